import jax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxbart
from jaxbart import Config, JaxbartError
from tests.support import python


@pytest.mark.parametrize(
    ("name", "published"), [("bart-base", 139_420_416), ("bart-large", 406_291_456)]
)
def test_presets_have_the_published_parameter_counts(name, published):
    config = Config.preset(name)
    params = jax.eval_shape(lambda: jaxbart.nn.Bart(config, rngs=nnx.Rngs(0)).params)
    # transformers counts two unused rows in each position table, and not the logits' bias.
    expected = published - 4 * config.d_model + config.vocab_size
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == expected


@given(
    st.sampled_from(list(Config.__dataclass_fields__)),
    st.sampled_from([None, -1, 10**12 + 0.5j, "many", float("nan"), [1]]),
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(JaxbartError, match=name):
        Config(**{name: value})


def test_heads_must_divide_the_width():
    with pytest.raises(JaxbartError, match="multiple of decoder_attention_heads"):
        Config(decoder_attention_heads=7)


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(JaxbartError, match="bart-base, bart-large"):
        Config.preset("bart-huge")


def test_the_blocks_import_alone_and_change_no_jax_setting():
    run = python(
        "-c",
        "import sys, jax; before = dict(jax.config.values)\n"
        "import jaxbart.functional, jaxbart.decoding\n"
        "assert not {'flax', 'tokenizers', 'orbax'} & set(sys.modules)\n"
        "jaxbart.load\n"
        "assert before.items() <= jax.config.values.items()",
    )
    assert run.returncode == 0, run.stderr
