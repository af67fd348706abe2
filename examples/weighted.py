"""An objective of one's own: each answer counts as much as its row's `weight` says.

jaxbart train --model gpt2 --objective examples/weighted.py:Weighted --train rows.jsonl ...
"""

from jaxbart import training


class Weighted(training.Objective):
    columns = ("prompt", "completion", "weight")

    def examples_of(self, prompt, completion, weight):
        start = len(self.tokenizer.encode(prompt))
        ids = self.tokenizer.encode(prompt + completion)
        labels = [-100] * (start - 1) + ids[start:]
        yield {"target": ids[:-1], "labels": labels, "weight": float(weight)}

    def count(self, batch):
        return batch.extras["present"].sum()

    def loss(self, model, batch, key):
        log_probs, examples = model.example_log_probs(batch, key), self.count(batch).clip(min=1)
        weighted = -(batch.extras["weight"] * log_probs).sum() / examples
        return weighted, {"log_prob": log_probs.sum() / examples}
