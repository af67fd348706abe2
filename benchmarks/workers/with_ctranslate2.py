"""Generated texts by CTranslate2, with the checkpoint's options translated to its names."""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.workers.protocol import Output, Summarize, serve

# Its converters import PyTorch when they can, which would count against its memory and start-up.
sys.modules.update(torch=None, transformers=None)  # type: ignore[call-overload]
import ctranslate2  # noqa: E402

WINDOW = 1024


def load(model: str, precision: str, threads: int, replicas: int = 1) -> Summarize:
    # The peers have tokenizers 0.x, not the version that is type-checked.
    tokenizer: Any = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.enable_truncation(WINDOW)
    defaults = json.loads(Path(model, "generation_config.json").read_text())
    cores = {"inter_threads": replicas, "intra_threads": threads // replicas}
    has_encoder = "decoder_start_token_id" in defaults
    kind = ctranslate2.Translator if has_encoder else ctranslate2.Generator
    network = kind(model, compute_type=precision, **cores)

    def summarize(texts: list[str], batch_size: int, options: dict[str, Any]) -> list[Output]:
        options, sources = defaults | options, [x.tokens for x in tokenizer.encode_batch(texts)]
        shared = {
            "max_batch_size": batch_size,
            "beam_size": options["num_beams"],
            "length_penalty": options.get("length_penalty", 1),
            "no_repeat_ngram_size": options.get("no_repeat_ngram_size", 0),
            "return_end_token": True,
        }
        # Its lengths leave out the start token.
        least = options.get("min_new_tokens", max(options.get("min_length", 0) - 1, 0))
        most = options.get("max_new_tokens", options.get("max_length", 0) - 1)
        if has_encoder:
            forced = [options["forced_bos_token_id"]] if "forced_bos_token_id" in options else []
            results = network.translate_batch(
                sources,
                target_prefix=[list(map(tokenizer.id_to_token, forced))] * len(texts)
                if forced
                else None,
                max_input_length=0,
                min_decoding_length=least,
                max_decoding_length=most,
                **shared,
            )
            rows = [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results]
        else:
            lengths = {"min_length": least, "max_length": most, "include_prompt_in_result": False}
            rows = [
                x.sequences_ids[0] for x in network.generate_batch(sources, **lengths, **shared)
            ]
        return [{"tokens": row, "text": tokenizer.decode(row)} for row in rows]

    return summarize


if __name__ == "__main__":
    serve(load, ctranslate2.__version__)
