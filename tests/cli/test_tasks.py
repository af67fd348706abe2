import json
from dataclasses import asdict

import jax
import numpy as np
import pytest

import jaxbart
from jaxbart import JaxbartError
from tests.support import FAMILIES, FIXTURES, family, python, reference, write_rows

PAIRS = list(map(tuple, reference("families/families.json")["pairs"]))


@pytest.fixture
def run(invoke, tmp_path):
    path = tmp_path / "rows.csv"
    lines = ["Id;Text;Other", *(f"{id};{a} <mask>;{b}" for id, (a, b) in enumerate(PAIRS))]
    path.write_text("\n".join(lines), "utf-16")

    def run(command, name, *flags):
        arguments = [command, path, f"--model={FAMILIES / name}", *flags]
        rows = list(map(json.loads, invoke(*arguments, "--format=jsonl").splitlines()))
        assert [row.pop("id") for row in rows] == list("0123")
        assert invoke(*arguments).count("\n") == 4
        return rows

    return run


INPUTS = [(f"{a} <mask>", b) for a, b in PAIRS]
TEXTS = [text for text, _ in INPUTS]


def test_each_command_gives_the_fields_of_its_method(run):
    def fields(results):
        return list(map(asdict, results))

    classifier = family("bart-classifier")
    assert run("classify", "bart-classifier", "--pair-field=other") == fields(
        classifier.classify(INPUTS)
    )
    assert run("classify", "bart-classifier", "--labels=a, b") == fields(
        classifier.classify(TEXTS, labels=["a", "b"])
    )
    assert run("answer", "bert-span", "--question-field=text", "--field=other") == fields(
        family("bert-span").answer(INPUTS)
    )
    asked = [("Why?", text) for text in TEXTS]
    assert run("answer", "bert-span", "--question=Why?", "--field=text") == fields(
        family("bert-span").answer(asked)
    )
    assert run("tag", "bert-tokens", "--grouping=token") == fields(
        family("bert-tokens").tag(TEXTS, grouping="token")
    )
    assert run("score", "gpt2") == fields(family("gpt2").score(TEXTS))
    assert run("score", "t5", "--target-field=other") == fields(family("t5").score(INPUTS))
    assert np.array_equal(
        np.float32([x["embedding"] for x in run("embed", "bert")]), family("bert").embed(TEXTS)
    )
    assert [x["candidates"] for x in run("fill-mask", "bert")] == [
        fields(x.candidates) for x in family("bert").fill_mask(TEXTS)
    ]


def test_classify_prints_a_logit_on_request(invoke):
    [found] = family("bart-classifier").classify(["Tide"])
    model = f"--model={FAMILIES / 'bart-classifier'}"
    output = invoke("classify", "-", model, "--logits", input="Tide")
    assert output == f"{found.label}\t{found.logits[found.label]:.3f}\n"


def test_evaluate_measures_given_outputs_against_the_best_reference(invoke, tmp_path):
    row = {
        "out": "The cats sat. It rained hard",
        "target": ["Nothing alike", "It rained hard. The cat sat."],
    }
    path = write_rows(tmp_path / "a.jsonl", [row])
    found = json.loads(
        invoke("evaluate", path, "--prediction-field=out", "--metric=rouge,bleu,squad")
    )
    assert [found[x] for x in ("rouge1", "rouge2", "rougeL", "rougeLsum")] == pytest.approx(
        [100, 80, 50, 100]
    )
    assert (found["exact_match"], found["f1"]) == (0, pytest.approx(80))
    assert found["bleu_signature"].startswith("nrefs:2|case:mixed|eff:no|tok:13a")


def test_evaluate_runs_a_model_of_each_kind(invoke, tmp_path):
    def evaluate(name, rows, *flags):
        return json.loads(
            invoke(
                "evaluate",
                write_rows(tmp_path / "a.jsonl", rows),
                f"--model={FAMILIES / name}",
                *flags,
            )
        )

    for name, rows in {
        "bart": [{"source": a, "target": b} for a, b in PAIRS],
        "gpt2": [{"text": a} for a, _ in PAIRS],
    }.items():
        perplexity = np.exp(reference(f"families/{name}.npz")["loss"])
        assert evaluate(name, rows, "--metric=perplexity")["perplexity"] == pytest.approx(
            perplexity, rel=1e-3
        )
    [own] = family("t5").generate("Tide", num_beams=2)
    assert (
        evaluate("t5", [{"source": "Tide", "target": own.text}], "--num-beams=2")["rouge1"] == 100
    )
    best = reference("families/bert-classifier.npz")["logits"].argmax(-1).tolist()
    labels = [*best[:3], (best[3] + 1) % 3]
    rows = [{"text": a, "b": b, "label": x} for (a, b), x in zip(PAIRS, labels, strict=True)]
    assert evaluate("bert-classifier", rows, "--pair-field=b")["accuracy"] == 75
    [found] = family("bert-span").answer(PAIRS[:1])
    assert (
        evaluate(
            "bert-span",
            [{"question": PAIRS[0][0], "context": PAIRS[0][1], "answers": found.answer}],
        )["f1"]
        == 100
    )
    long = [{"source": "The tide is high. " * 40, "target": "Tide"}]
    assert {"rouge1", "bleu"} < evaluate("t5", long, "--long=chunk", "--num-beams=2").keys()
    with pytest.raises(JaxbartError, match="perplexity needs its whole source"):
        evaluate("t5", long, "--long=chunk", "--metric=rouge,perplexity")
    with pytest.raises(JaxbartError, match="names no languages"):
        evaluate("bart", long, "--to=de")
    with pytest.raises(JaxbartError, match="'maybe' is none of contradiction"):
        evaluate("bert-classifier", [{"text": "a", "label": "maybe"}])
    with pytest.raises(JaxbartError, match="cannot be measured by bleu"):
        evaluate("bert-classifier", rows, "--metric=bleu")


def test_export_writes_a_run_for_transformers_and_overwrites_nothing(invoke, tmp_path):
    stored = FIXTURES / "formats" / "1"
    invoke("export", stored / "run", tmp_path / "out", "--step=8")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["architectures"] == [
        "MarianMTModel"
    ]
    exported, own = (
        jaxbart.load(x).generate("The mill.")[0] for x in (tmp_path / "out", stored / "model")
    )
    assert (exported.tokens, exported.score) == (own.tokens, pytest.approx(own.score, abs=1e-3))
    with pytest.raises(JaxbartError, match="already exists"):
        invoke("export", stored / "run", tmp_path / "out")
    with pytest.raises(JaxbartError, match=r"steps \[6, 8\]"):
        invoke("export", stored / "run", tmp_path / "other", "--step=3")


def test_info_counts_a_preset_and_a_folder(invoke):
    assert "124,439,808" in invoke("info", "gpt2")
    found = json.loads(invoke("info", FAMILIES / "t5", "--format=jsonl", "--precision=int8"))
    weights = jaxbart.load(FAMILIES / "t5", precision="int8").params
    assert found["weight_bytes"] == sum(x.nbytes for x in jax.tree.leaves(weights))


@pytest.mark.parametrize(
    "arguments",
    [
        ["classify"],
        ["evaluate", "--model=a"],
        ["train", "--preset=gpt2", "--out=unused", "--train"],
        ["train"],
    ],
)
def test_a_mistyped_path_is_reported_before_jax_is_imported(arguments):
    run = python("-X", "importtime", "-m", "jaxbart", *arguments, "missing.csv")
    assert (run.returncode, "jaxlib" in run.stderr) == (1, False)
    assert "error: Cannot read missing.csv" in run.stderr


@pytest.mark.parametrize("flags", [(), ("--lines",)])
def test_offsets_are_into_the_files_own_text(invoke, tmp_path, flags):
    text = "\r\n  The mill.\r\n\tThe tide.\r\n"
    (path := tmp_path / "a.txt").write_bytes(text.encode("utf-8-sig"))
    model = f"--model={FAMILIES / 'bert-tokens'}"
    rows = invoke("tag", path, model, "--grouping=none", "--format=jsonl", *flags).splitlines()
    for own, row in zip(text.splitlines()[1:] if flags else [text], rows, strict=True):
        entities = json.loads(row)["entities"]
        assert [own[x["start"] : x["end"]] for x in entities] == [x["text"] for x in entities] != []
