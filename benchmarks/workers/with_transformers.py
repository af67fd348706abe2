"""Summaries by transformers on PyTorch."""

from typing import Any

import torch
import transformers

from benchmarks.workers.protocol import Output, Summarize, serve


def load(model: str, precision: str, threads: int) -> Summarize:
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=precision)
    window = network.config.max_position_embeddings

    def summarize(texts: list[str], batch_size: int, options: dict[str, Any]) -> list[Output]:
        outputs = []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer(
                texts[start : start + batch_size],
                truncation=True,
                max_length=window,
                padding=True,
                return_tensors="pt",
            )
            with torch.inference_mode():
                rows = network.generate(**batch, **options)[:, 1:].tolist()
            for row in rows:
                end = tokenizer.eos_token_id
                tokens = row[: row.index(end) + 1] if end in row else row
                text = tokenizer.decode(
                    tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
                outputs.append({"tokens": tokens, "text": text})
        return outputs

    return summarize


if __name__ == "__main__":
    serve(load, transformers.__version__)
