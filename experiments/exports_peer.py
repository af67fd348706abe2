"""The half of `experiments.exports` that runs in the peers' Python: JSON in, JSON out."""

import json
import sys
from typing import Any

import peft
import torch
import transformers


def answers(
    folder: str, inputs: list[list[str]], last_ids: list[Any], adapter: str | None = None
) -> list[dict[str, Any]]:
    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures or []
    model = getattr(transformers, architecture).from_pretrained(folder).eval()
    network = peft.PeftModel.from_pretrained(model, adapter).eval() if adapter else model
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(adapter or folder), []
    for texts, target in zip(inputs, last_ids, strict=True):
        encoded = dict(tokenizer(*texts, return_tensors="pt"))
        if model.config.is_encoder_decoder and model.can_generate():
            encoded["decoder_input_ids"] = torch.tensor(target)
        output = network(**encoded)
        if "start_logits" in output:
            logits = torch.stack([output.start_logits, output.end_logits], -1)
        else:
            logits = output[0]
        found.append({"ids": encoded["input_ids"][0].tolist(), "logits": logits.tolist()})
    return found


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        json.dump({name: answers(**x) for name, x in json.load(sys.stdin).items()}, sys.stdout)
