import json
from dataclasses import replace

import jax
import pytest

import jaxbart
from jaxbart.backends import fastest_backend
from jaxbart.backends.cpu import NativeBackend, XlaCpuBackend
from jaxbart.engine import weights
from jaxbart.functional.backend import PLAIN
from jaxbart.host import cpu_features
from tests.support import TINY, all_tokens, python, reference

GENERATION = reference("generation.json")
BEAM_CASE = next(case for case in GENERATION["cases"] if case["options"] == {"num_beams": 3})


@pytest.mark.parametrize("choice", ["plain", "xla", "many rows by xla"])
def test_every_choice_of_ops_gives_the_tokens_of_transformers(tiny, monkeypatch, choice):
    backend = {"plain": PLAIN, "xla": XlaCpuBackend()}.get(choice)
    if backend is None:
        backend = fastest_backend(jax.default_backend(), tiny.config, "float32")
        backend = (
            replace(backend, only_few_rows=True) if isinstance(backend, NativeBackend) else backend
        )
    monkeypatch.setattr(weights, "fastest_backend", lambda *_: backend)
    # The long text makes the room for sources grow and then shrink again.
    long = "Tide " * 30
    results = jaxbart.load(TINY).generate(
        [long, *GENERATION["texts"], long], num_beams=3, batch_size=2
    )
    assert [all_tokens(result) for result in results[1:-1]] == BEAM_CASE["tokens"]
    assert results[0].tokens == results[-1].tokens


@pytest.mark.parametrize(("compiler", "warns"), [("no-such-compiler", False), ("false", True)])
def test_without_a_working_compiler_it_still_runs(tmp_path, compiler, warns):
    run = python(
        *("-m", "jaxbart", "generate", "-", "--model", TINY, "--num-beams=3", "--format=jsonl"),
        input=GENERATION["texts"][0],
        env={"CXX": compiler, "JAXBART_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"},
    )
    assert [json.loads(run.stdout)["tokens"]] == BEAM_CASE["tokens"][0]
    assert ("without the faster CPU kernels" in run.stderr) == (warns and "avx2" in cpu_features())
