"""`--module FILE.py:FUNCTION`, on a saved model whose decoder has a mixture of experts."""

import json
import runpy
from textwrap import dedent

import jax
import pytest
from flax import nnx

import jaxbart
from jaxbart import JaxbartError, nn
from jaxbart.diagnostics import device, run
from jaxbart.diagnostics.report import Measurement
from jaxbart.diagnostics.subjects import subjects_of
from jaxbart.functional.int8 import RotatedMatrix
from tests.support import FIXTURES, TINY

CODE = """
    import jax
    import numpy as np
    from flax import nnx
    from jaxbart import nn

    class Experts(nnx.Module):
        def __init__(self, width, rngs):
            self.router = nnx.Linear(width, 3, rngs=rngs)
            self.experts = nnx.List(nn.FeedForward(width, 64, rngs=rngs) for _ in range(3))

        def __call__(self, x):
            shares = jax.nn.softmax(self.router(x))
            return sum(shares[..., i, None] * expert(x) for i, expert in enumerate(self.experts))

    def stock(config):
        shapes = nnx.eval_shape(lambda: nn.Bart(config, rngs=nnx.Rngs(0))).params
        random = np.random.default_rng(0)
        params = jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype("float32"), shapes)
        return nn.Bart.from_params(config, jax.device_put(params))

    def build(config):
        module = stock(config)
        module.decoder.layers[0].feed_forward = Experts(config.d_model, nnx.Rngs(0))
        return module

    def fails(config):
        return 1 / 0

    def exits(config):
        raise SystemExit(0)

    def forgets(config):
        pass

    if __name__ == "__main__":
        raise AssertionError("The main block ran.")
"""
TEXT, SEARCH = "The mill is by the river.", {"num_beams": 2, "max_new_tokens": 5}
FLAGS = ("--num-beams=2", "--max-new-tokens=5")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "experts.py"
    path.write_text(dedent(CODE))
    return path


@pytest.fixture(scope="module")
def saved(file, tiny):
    build = runpy.run_path(str(file))["build"]
    jaxbart.from_module(build(tiny.config), like=tiny).save(file.parent / "model")
    return file.parent / "model"


def info(invoke, *arguments):
    return json.loads(invoke("info", *arguments, "--length=16", "--format=jsonl"))


def test_generate_summarize_and_trace_run_the_saved_layers(invoke, file, saved, tmp_path):
    [expected] = jaxbart.load(saved, module=runpy.run_path(str(file))["build"]).generate(
        TEXT, **SEARCH
    )
    flags = ("--model", saved, "--module", f"{file}:build", *FLAGS)
    (tmp_path / "text.txt").write_text(TEXT)
    for command in ("generate", "summarize"):
        found = json.loads(invoke(command, tmp_path / "text.txt", *flags, "--format=jsonl"))
        assert found["text"] == expected.text
    assert f"output: {expected.text.strip()}" in invoke("trace", TEXT, *flags).replace(":  ", ": ")


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_info_counts_the_experts_with_their_code_and_without(invoke, file, saved, precision):
    stock = info(invoke, TINY, "--precision", precision)
    from_file = info(invoke, saved, "--precision", precision)
    from_code = info(invoke, saved, "--precision", precision, "--module", f"{file}:build")
    added = 3 * (2 * 32 * 64 + 64 + 32) + (32 * 3 + 3) - (2 * 32 * 32 + 32 + 32)
    assert from_file["parameters"] == from_code["parameters"] == stock["parameters"] + added
    assert from_file["weight_bytes"] == from_code["weight_bytes"] > stock["weight_bytes"]
    assert from_file["forward_flops"] is from_file["cache_bytes"] is None
    if precision == "float32":
        plain = info(invoke, TINY, "--module", f"{file}:stock")
        for name, tokens in (("forward_flops", 16), ("decode_step_flops", 1)):
            assert from_code[name] - plain[name] == pytest.approx(2 * tokens * added, rel=0.5)
        positions = 16 * 4
        assert from_code["cache_bytes"] == stock["cache_bytes"] + positions


def test_info_reads_a_module_file_that_names_no_classes(invoke):
    folder = FIXTURES / "formats/2/run/model-2"
    data = (folder / "module.safetensors").read_bytes()
    assert info(invoke, folder)["weight_bytes"] == len(data) - 8 - int.from_bytes(
        data[:8], "little"
    )
    assert "unknown" in invoke("info", folder)


def test_bench_gives_each_trained_folder_its_own_module(file, saved, tiny, tmp_path):
    def narrow(config):
        module = functions["stock"](config)
        module.encoder.layers[0].feed_forward = nn.FeedForward(config.d_model, 8, rngs=nnx.Rngs(0))
        return module

    functions = runpy.run_path(str(file))
    jaxbart.from_module(narrow(tiny.config), like=tiny).save(tmp_path / "narrow")
    subjects = subjects_of([saved, tmp_path / "narrow"], [functions["build"], narrow])
    assert list(subjects) == [f"{saved} with module 1", f"{tmp_path / 'narrow'} with module 2"]


def test_bench_compares_the_stock_layers_with_a_module_in_int8(invoke, file, monkeypatch):
    models = []

    def note_model(runtime, case, rounds):
        models.append(runtime.weights.current())
        speed = 1 / len(models)
        found = Measurement(case=case, tokens_per_second=speed, step_seconds=1, compile_seconds=0)
        return found, None, None, None

    monkeypatch.setattr(device, "_BYTES_READ", (2**16, 2**16))
    monkeypatch.setattr(device, "_MATRIX_SIZE", (64, 64))
    flags = ("--module", f"{file}:build", "--precision=int8", "--length=8", "--output-length=2")
    timed = json.loads(invoke("bench", TINY, *flags, "--rounds=1", "--format=json"))
    assert timed["measurements"][0]["tokens_per_second"] > 0

    monkeypatch.setitem(run._WORK, "decoding", note_model)
    *_, first, second = invoke("bench", TINY, "--module=stock", *flags).splitlines()
    assert first.startswith(f"{TINY}: int8")
    assert second.startswith(f"{TINY} with {file}:build: int8")
    assert " 0.50 " in second
    expert = models[1].decoder.layers[0].feed_forward.child.experts[0]
    assert isinstance(expert.params["expand"]["weight"], RotatedMatrix)
    assert len(jax.tree.leaves(models[0])) < len(jax.tree.leaves(models[1]))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{file}", "must be FILE.py:FUNCTION"),
        ("{file}:", "must be FILE.py:FUNCTION"),
        ("", "must be FILE.py:FUNCTION"),
        ("missing.py:build", "no file missing.py"),
        ("{file}:biuld", "no such function"),
        ("{file}:fails", r"ZeroDivisionError at line \d+"),
        ("{file}:exits", "SystemExit"),
        ("{file}:forgets", "not NoneType"),
        ("{file}:stock", "build the module as it was"),
        ("{folder}/broken.py:build", "SyntaxError.*line 1"),
    ],
)
def test_a_bad_value_gets_one_error_from_every_command(invoke, file, saved, value, message):
    (file.parent / "broken.py").write_text("def build(")
    flag = "--module=" + value.format(file=file, folder=file.parent)
    for command in (["info", saved], ["bench", saved], ["trace", TEXT, "--model", saved]):
        with pytest.raises(JaxbartError, match=message):
            invoke(*command, flag)


def test_no_command_runs_a_saved_module_without_its_code(invoke, saved):
    for command in (["bench", TINY, saved], ["trace", TEXT, "--model", saved]):
        with pytest.raises(JaxbartError, match="name it with --module"):
            invoke(*command)


def test_a_job_does_not_resume_after_a_file_that_its_module_imports_changed(
    invoke, file, saved, tmp_path
):
    (helper := tmp_path / "mill_helper.py").write_text(file.read_text())
    (tmp_path / "main.py").write_text("from mill_helper import build")
    (texts := tmp_path / "texts.txt").write_text(TEXT)
    flags = ["--model", saved, "--module", f"{tmp_path / 'main.py'}:build", "--lines", *FLAGS]
    job = ["generate", texts, *flags, "--output", tmp_path / "out.txt"]
    invoke(*job)
    texts.write_text(f"{TEXT}\nTide")
    helper.write_text(file.read_text().replace("softmax", "sigmoid"))
    with pytest.raises(JaxbartError, match="before mill_helper, which --module imports, changed"):
        invoke(*job)
