"""What a JSON Schema costs SmolLM2: the time to prepare it, and the share of speed that is left.

python -m benchmarks.structured --data multi30k.test2016.jsonl
"""

import argparse
import time
import warnings
from typing import Any

import numpy as np

import jaxbart
from benchmarks.articles import positive, read_field
from benchmarks.machine import describe_cpu
from benchmarks.report import Table, report

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
_THING = {
    "name": {"type": "string"},
    "kind": {"enum": ["person", "animal", "object", "place"]},
    "count": {"type": "integer", "minimum": 1, "maximum": 99},
    "is_moving": {"type": "boolean"},
}
_ITEM = {"type": "object", "properties": _THING, "required": list(_THING)}
SCHEMA = {"type": "array", "items": _ITEM, "minItems": 4}  # It cannot end within TOKENS.


def seconds(model: jaxbart.Model, prompts: list[str], **options: Any) -> float:
    began = time.perf_counter()
    results = model.generate(prompts, min_new_tokens=TOKENS, max_new_tokens=TOKENS, **options)
    assert all(len(result.tokens) == TOKENS for result in results)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="with an `en` field")
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "An output reached the maximum length")
    prompts = [f"{x}\nThe things in it, as JSON:\n" for x in read_field(arguments.data, "en", 32)]
    model = jaxbart.load(MODEL, precision="int8")
    preparing = []
    for schema in (_ITEM, SCHEMA):  # The first also spells out the vocabulary.
        began = time.perf_counter()
        model.options(json_schema=schema)
        preparing.append(time.perf_counter() - began)
    table: Table = {}
    for title, count, beams in (
        ("one prompt", 1, 1),
        ("one, 4 beams", 1, 4),
        ("32 prompts", 32, 1),
    ):
        # Without drafts, since each text would gain differently from them.
        search: Any = {"num_beams": beams, "drafts": False}
        _, *turns = (
            [seconds(model, prompts[:count], **search, json_schema=x) for x in (None, SCHEMA)]
            for _ in range(1 + arguments.rounds)
        )
        free, bound = (count * TOKENS / np.median(turns, 0)).tolist()
        table[title] = {"tokens/s": free, "with the schema": bound, "share": bound / free}
    facts = {"machine": describe_cpu(), "seconds for the first schema, and another": preparing}
    report("structured", facts, table, as_rows=True)


if __name__ == "__main__":
    main()
