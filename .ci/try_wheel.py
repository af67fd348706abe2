"""Generate, tokenise and train with an installed jaxbart. The argument is tests/fixtures."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxbart
import jaxbart.nn
from jaxbart import training
from jaxbart.tokenize.tokenizer_files import read_tokenizer

assert Path(jaxbart.__file__).is_relative_to(sys.prefix), "This is not the installed package."
tiny = Path(sys.argv[1], "tiny-bart")
expected = json.loads(Path(sys.argv[1], "generation.json").read_text())
[case] = [case for case in expected["cases"] if case["options"] == {"num_beams": 3}]

model = jaxbart.load(tiny)
[result] = model.generate(expected["texts"][0], num_beams=3)
assert [result.tokens] == case["tokens"][0], result
assert model.generate("The mill.", regex="tide")[0].text == "tide"
assert isinstance(model.module, jaxbart.nn.Bart)

# The tests have the `tokenizers` that `transformers` admits, and users get the newest.
families = Path(sys.argv[1], "families")
pairs = json.loads((families / "families.json").read_text())["pairs"]
for answers in sorted(families.glob("*.npz")):
    tokenizer, recorded = read_tokenizer(answers.with_suffix("")), np.load(answers)
    for pair, ids, mask in zip(
        pairs, recorded["input_ids"], recorded["attention_mask"], strict=True
    ):
        texts = list(map(tokenizer.text_ids, pair))
        alone, together = (tokenizer.wrap(*texts[:count]).ids for count in (1, 2))
        assert ids[mask > 0].tolist() in (alone, together), answers.name

with tempfile.TemporaryDirectory() as folder:
    rows = Path(folder, "rows.jsonl")
    rows.write_text(
        "".join(json.dumps({"source": x, "target": x}) + "\n" for x in expected["texts"])
    )
    recipe = training.Recipe(model=str(tiny), train=str(rows), out=f"{folder}/run", steps=2)
    trained = jaxbart.load(training.train(recipe))
    assert (trained.params["embedding"]["weight"] != model.params["embedding"]["weight"]).any()
print("The wheel generates and trains.")
