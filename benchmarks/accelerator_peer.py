"""`transformers` on the work of `benchmarks.accelerator`, in a process of its own, without JAX."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def median_seconds(run: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def measure(config: dict[str, Any], decoding: list[int], training: list[int]) -> dict[str, Any]:
    with torch.device(DEVICE):
        model = transformers.BartForConditionalGeneration(transformers.BartConfig(**config))

    def random_ids(rows: int, length: int) -> Any:
        return torch.randint(4, config["vocab_size"], (rows, length), device=DEVICE)

    rows, source, target = training
    sources, labels = random_ids(rows, source), random_ids(rows, target)
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, fused=True)

    def learn() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(sources, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step_seconds = median_seconds(learn)
    inputs, beams, source, steps = decoding
    sources, model = random_ids(inputs, source), model.to(torch.bfloat16).eval()
    options = {"num_beams": beams, "min_new_tokens": steps, "max_new_tokens": steps}
    return {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU",
        "articles/s": inputs / median_seconds(lambda: model.generate(sources, **options)),
        "train step ms": 1e3 * step_seconds,
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
