"""Steps of TRL's GRPO, at its fastest on a CPU: in float32, and with no layer computed twice.

Each line of input starts a step, which is answered with its seconds and its answers' mean length.
"""

import json
import sys
import tempfile
import time
from typing import Any

import transformers
import trl
from datasets import Dataset


def short(completions: list[Any], **_: Any) -> list[float]:
    return [-len(x[0]["content"]) for x in completions]


def main(model: str, rows: list[Any], prompts: int, steps: int, **settings: Any) -> None:
    class InTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            input()
            self.began = time.perf_counter()

        def on_log(self, *_: Any, **given: Any) -> None:
            length = given["logs"].get("completions/mean_length")
            print(json.dumps([time.perf_counter() - self.began, length]), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        asked = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=prompts * settings["num_generations"],
            num_generations=settings["num_generations"],
            max_completion_length=settings["max_new_tokens"],
            learning_rate=settings["learning_rate"],
            max_steps=steps,
            model_init_kwargs={"dtype": "float32"},
            activation_checkpointing=False,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = trl.GRPOTrainer(model, short, asked, Dataset.from_list(rows), callbacks=[InTurns])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
