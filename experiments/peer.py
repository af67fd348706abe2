"""What transformers computes on published checkpoints. The peers' Python runs this.

python -m experiments.peer FUNCTION, with its arguments as JSON on standard input
"""

import json
import sys
from typing import Any

import torch
import transformers as hf


def load(model: str) -> tuple[Any, Any]:
    kind = getattr(hf, hf.AutoConfig.from_pretrained(model).architectures[0])
    return hf.AutoTokenizer.from_pretrained(model), kind.from_pretrained(
        model, dtype="float32"
    ).eval()


def forward(model: str, texts: list[str], decodings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each text's ids, logits for every 97th token or label, and generated tokens."""
    (tokenizer, network), found = load(model), []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        both_sides = network.config.is_encoder_decoder
        target = (
            torch.cat([torch.tensor([[network.config.decoder_start_token_id]]), ids[:, :-1]], 1)
            if both_sides
            else None
        )
        output = network(ids, decoder_input_ids=target) if both_sides else network(ids)
        logits = output.get("logits", None)
        if logits is None:
            logits = torch.stack([output.start_logits, output.end_logits], -1)
        generated = [
            network.generate(ids, **options)[0, 1 if both_sides else ids.shape[1] :].tolist()
            for options in (decodings if network.can_generate() else [])
        ]
        kept = logits[0, ..., :: 97 if logits.shape[-1] > 97 else 1]
        found.append({"ids": ids[0].tolist(), "logits": kept.tolist(), "generated": generated})
    return found


def labels(model: str, pairs: list[list[str]]) -> list[str]:
    (tokenizer, network), found = load(model), dict[int, int]()
    order = sorted(range(len(pairs)), key=lambda row: len("".join(pairs[row])))
    for start in range(0, len(order), 16):
        rows = order[start : start + 16]
        inputs = tokenizer([tuple(pairs[row]) for row in rows], padding=True, return_tensors="pt")
        found |= dict(zip(rows, network(**inputs).logits.argmax(-1).tolist(), strict=True))
    return [network.config.id2label[found[row]] for row in range(len(pairs))]


def readings(model: str, pairs: list[list[str]], window: int, stride: int) -> list[Any]:
    """For each question and each window of its context: the context's logits and offsets."""
    (tokenizer, network), found = load(model), list[Any]()
    settings = {"max_length": window, "stride": stride, "truncation": "only_second"}
    for question, context in pairs:
        windows = tokenizer(
            question.lstrip(),
            context,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            **settings,
        )
        found.append([])
        for index, ids in enumerate(windows.input_ids):
            output = network(torch.tensor([ids]))
            places = [i for i, text in enumerate(windows.sequence_ids(index)) if text == 1]
            logits = torch.stack([output.start_logits[0], output.end_logits[0]], -1)[places]
            found[-1].append([logits.tolist(), [windows.offset_mapping[index][i] for i in places]])
    return found


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    function: Any = {"forward": forward, "labels": labels, "readings": readings}[sys.argv[1]]
    with torch.inference_mode():
        json.dump(function(**json.load(sys.stdin)), sys.stdout)
