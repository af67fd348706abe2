"""Whisper: BART's layers with the norms first, over a spectrogram."""

from typing import Any

from jaxbart.config import DROPOUTS, FRAME_STEP, SAMPLE_RATE, Config
from jaxbart.functional.audio import FRAME_LENGTH
from jaxbart.hub.families.bart import BART
from jaxbart.hub.family import Family

_SIDE_SIZES = {"layers": 4, "attention_heads": 6, "ffn_dim": 1536}
_DEFAULTS = {
    **{f"{side}_{x}": size for side in ("encoder", "decoder") for x, size in _SIDE_SIZES.items()},
    **dict.fromkeys(DROPOUTS, 0.0),
    "vocab_size": 51865,
    "d_model": 384,
    "activation_function": "gelu",
    "init_std": 0.02,
}


class _Whisper(Family):
    def further_files(self, config: Config) -> dict[str, dict[str, Any]]:
        seconds = config.most_frames * FRAME_STEP // SAMPLE_RATE
        features = {"feature_size": config.source_features, "chunk_length": seconds}
        features |= {"sampling_rate": SAMPLE_RATE, "hop_length": FRAME_STEP, "n_fft": FRAME_LENGTH}
        classes = {"feature_extractor_type": "WhisperFeatureExtractor"}
        return {"preprocessor_config.json": classes | features}


WHISPER = _Whisper(
    model_type="whisper",
    architectures={"WhisperForConditionalGeneration": "language", "WhisperModel": "language"},
    traits={
        "source_strides": (1, 2),
        "norm_placement": "pre",
        "embedding_norm": False,
        "output_bias": False,
    },
    settings={
        **{name: (name, default) for name, default in _DEFAULTS.items()},
        "source_features": ("num_mel_bins", 80),
        "encoder_max_positions": ("max_source_positions", 1500),
        "max_position_embeddings": ("max_target_positions", 448),
    },
    assumed={"is_causal": None, "scale_embedding": False},
    token_ids={"decoder_start_token_id": 50257, "eos_token_id": 50256, "pad_token_id": 50256},
    prefix="model.",
    body={**BART.body, "embedding": "decoder.embed_tokens", "front_end.conv{n}": "encoder.conv{n}"},
    output="proj_out.weight",
    # A bias of the keys adds the same to all of a query's scores, and so changes nothing.
    unstored=r".*\.k_proj\.bias",
    speech_keys=(
        *("begin_suppress_tokens", "forced_decoder_ids", "is_multilingual", "language", "task"),
        *("max_initial_timestamp_index", "alignment_heads", "lang_to_id", "task_to_id"),
        *("bos_token_id", "no_timestamps_token_id", "prev_sot_token_id", "return_timestamps"),
    ),
)
