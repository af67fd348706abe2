"""An edit to an equation shows everywhere, and takes only that equation's kernel away."""

import json
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxbart import functional as F
from jaxbart.backends import equations
from jaxbart.backends.cpu import has_kernels
from jaxbart.backends.dispatch import use_backend
from jaxbart.backends.plain import PLAIN
from jaxbart.functional import activations, attention, norm
from tests.support import ROOT, TINY, normal, python

X = normal(0, 2, 5, 32)


def test_each_kernel_is_listed_with_the_equation_as_it_stands():
    """After a change to an equation, change its kernel alike, and then record the new digest."""
    found = {
        name: equations.digest(equation()) for name, (equation, _) in equations.KERNELS.items()
    }
    assert found == {name: digest for name, (_, digest) in equations.KERNELS.items()}
    assert activations.ACTIVATIONS.keys() <= found.keys()


def squared(function):
    return lambda *inputs, **settings: function(*inputs, **settings) ** 2


@pytest.mark.parametrize(
    ("names", "name", "kernel", "settings"),
    [
        (vars(attention), "attention_weights", "attention", {}),
        (vars(attention), "scaled_dot_product_attention", "attention", {"key_value_heads": 1}),
        (vars(norm), "layer_norm", "normalize", {}),
        (vars(norm), "rms_norm", "normalize", {"norm_type": "rms"}),
        (activations.ACTIVATIONS, "silu", None, {"activation": "silu"}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.filterwarnings("ignore:The equation")
def test_a_patched_equation_gives_the_value_and_the_gradient(
    monkeypatch, names, name, kernel, settings
):
    spec = F.BlockSpec(heads=2, **settings)
    params = F.init_block(jax.random.key(0), 32, 64, spec, std=0.2)

    def loss(x):
        return jnp.sin(F.block(params, x, spec)[0]).sum()

    before = jax.jit(partial(loss))(X)
    monkeypatch.setitem(names, name, squared(names[name]))
    # A context of its own keeps these traces apart from those of all other tests.
    with jax.make_user_context(None)(name):
        with pytest.warns(UserWarning, match="was edited"):
            lowered = jax.jit(loss).lower(X)
        trained = jax.jit(jax.value_and_grad(loss))(X)
        with use_backend(PLAIN):
            plain = jax.jit(jax.value_and_grad(loss))(X)
    assert abs(plain[0] - before) > 0.1
    assert_allclose([lowered.compile()(X), trained[0]], plain[0], rtol=1e-4)
    assert_allclose(trained[1], plain[1], atol=1e-3)
    running = {
        x for x in ("attention", "normalize", "linear") if f"@jaxbart_{x}" in lowered.as_text()
    }
    assert running == ({"attention", "normalize", "linear"} - {kernel} if has_kernels() else set())


SCRIPT = f"""
import json, jax, jaxbart
from jaxbart.backends import equations
model = jaxbart.load({str(TINY)!r})
[result] = model.generate([[0, 5, 9, 2]], num_beams=1, max_new_tokens=4, min_length=0)
batch = jaxbart.training.seq2seq_batch(model.config, [[0, 5, 9, 2]], [result.tokens], 2)
step = jax.jit(jax.value_and_grad(jaxbart.training.loss), static_argnums=1)
loss, _ = step(model.params, model.config, batch)
edited = list(filter(equations.is_edited, equations.KERNELS))
print(json.dumps([result.tokens, result.score, float(loss), edited]))
"""


def test_an_edit_to_the_source_shows_in_generate_and_training_alike(tiny, tmp_path):
    folder = shutil.copytree(ROOT / "jaxbart", tmp_path / "jaxbart") / "functional"
    for file, old, new in [
        ("attention.py", "jax.nn.softmax(scores)", "jax.nn.softmax(scores / 9)"),
        ("activations.py", "0.5 * x", "5 * x"),
        ("norm.py", "    centred = x -", "    # A comment is no edit.\n    centred = x   -"),
    ]:
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))
    run = python("-c", SCRIPT, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    tokens, score, loss, edited = json.loads(run.stdout)
    assert edited == ["attention", "gelu"]
    assert loss * len(tokens) == pytest.approx(-score, abs=1e-3)
    assert not np.isclose(tiny.score([([0, 5, 9, 2], tokens)])[0].score, score, atol=0.003)
