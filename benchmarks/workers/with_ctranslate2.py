"""Summaries by CTranslate2, with the checkpoint's options translated to its names."""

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
    translator = ctranslate2.Translator(
        model, compute_type=precision, inter_threads=replicas, intra_threads=threads // replicas
    )

    def summarize(texts: list[str], batch_size: int, options: dict[str, Any]) -> list[Output]:
        options = defaults | options
        forced_start = [tokenizer.id_to_token(options["forced_bos_token_id"])]
        results = translator.translate_batch(
            [encoding.tokens for encoding in tokenizer.encode_batch(texts)],
            target_prefix=[forced_start] * len(texts),
            max_batch_size=batch_size,
            max_input_length=0,
            beam_size=options["num_beams"],
            length_penalty=options["length_penalty"],
            no_repeat_ngram_size=options["no_repeat_ngram_size"],
            # Its lengths leave out the start token.
            min_decoding_length=max(options["min_length"] - 1, 0),
            max_decoding_length=options["max_length"] - 1,
            return_end_token=True,
        )
        rows = [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results]
        return [{"tokens": row, "text": tokenizer.decode(row)} for row in rows]

    return summarize


if __name__ == "__main__":
    serve(load, ctranslate2.__version__)
