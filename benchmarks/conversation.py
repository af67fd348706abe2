"""How long a chat's short second turn takes, as a share of a first turn with a long message.

python -m benchmarks.conversation --data cnn.jsonl
"""

import argparse
import time

import numpy as np

import jaxbart
from benchmarks.articles import positive, read_field
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS = 6000


def seconds_of_turns(model: jaxbart.Model, message: str, reply_tokens: int) -> list[float]:
    messages, seconds = list[dict[str, str]](), []
    for text in (message, "Say that more briefly."):
        messages.append({"role": "user", "content": text})
        began = time.perf_counter()
        [reply] = model.chat(messages, min_new_tokens=reply_tokens, max_new_tokens=reply_tokens)
        seconds.append(time.perf_counter() - began)
        messages.append({"role": "assistant", "content": reply.text})
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="with an `article` field")
    parser.add_argument("--reply-tokens", type=positive, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=positive, default=3)
    arguments = parser.parse_args()
    articles = read_field(arguments.data, "article", 300)
    messages = (article[:CHARACTERS] for article in articles if len(article) >= CHARACTERS)
    table: Table = {}
    for precision in ("int8", "float32"):
        model = jaxbart.load(MODEL, precision=precision)
        for tokens in arguments.reply_tokens:
            # The first conversation compiles. Each has an article of its own.
            _, *turns = (
                seconds_of_turns(model, next(messages), tokens) for _ in range(1 + arguments.rounds)
            )
            first, second = np.median(turns, 0).tolist()
            row = {"first, s": first, "second, s": second, "share": second / first}
            table[f"{precision}, replies of {tokens}"] = row
    report("conversation", {"machine": describe_cpu()}, table, as_rows=True)


if __name__ == "__main__":
    main()
