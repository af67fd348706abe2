"""Generated texts by CTranslate2, with the checkpoint's options translated to its names."""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.workers.protocol import Output, Run, serve

# Its converters import PyTorch when they can, which would count against its memory and start-up.
sys.modules.update(torch=None, transformers=None)  # type: ignore[call-overload]
import ctranslate2  # noqa: E402

WINDOW = 1024
T5_TRANSLATION = {"prefix": "translate English to German: ", "max_length": 300}


def load(model: str, precision: str, threads: int, task: str, replicas: int = 1) -> Run:
    # The peers have tokenizers 0.x, not the version that is type-checked.
    tokenizer: Any = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.enable_truncation(WINDOW)
    defaults = json.loads(Path(model, "generation_config.json").read_text())
    defaults |= T5_TRANSLATION if task == "translate" else {}
    cores = {"inter_threads": replicas, "intra_threads": threads // replicas}
    has_encoder = "decoder_start_token_id" in defaults
    kind = ctranslate2.Translator if has_encoder else ctranslate2.Generator
    network = kind(model, compute_type=precision, **cores)

    def run(texts: list[str], batch_size: int | None, options: dict[str, Any]) -> list[Output]:
        options = defaults | options
        sources = [
            x.tokens for x in tokenizer.encode_batch([options.get("prefix", "") + x for x in texts])
        ]
        shared = {
            "max_batch_size": batch_size,
            "beam_size": options["num_beams"],
            "length_penalty": options.get("length_penalty", 1),
            "no_repeat_ngram_size": options.get("no_repeat_ngram_size", 0),
            "sampling_topk": options["top_k"] if options.get("do_sample") else 1,
            "return_end_token": True,
        }
        # Its lengths leave out the start token.
        least = options.get("min_new_tokens", max(options.get("min_length", 0) - 1, 0))
        most = options.get("max_new_tokens", options.get("max_length", 0) - 1)
        if has_encoder:
            forced = options.get("forced_bos_token_id")
            prefixes = None if forced is None else [[tokenizer.id_to_token(forced)]] * len(texts)
            lengths = {
                "max_input_length": 0,
                "min_decoding_length": least,
                "max_decoding_length": most,
            }
            results = network.translate_batch(sources, target_prefix=prefixes, **lengths, **shared)
            rows = [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results]
        else:
            lengths = {"min_length": least, "max_length": most, "include_prompt_in_result": False}
            results = network.generate_batch(sources, **lengths, **shared)
            rows = [result.sequences_ids[0] for result in results]
        return [{"tokens": row, "text": tokenizer.decode(row)} for row in rows]

    return run


if __name__ == "__main__":
    serve(load)
