"""Every family and head, on a tiny random model, against what transformers computed on it."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxbart
from jaxbart import Config, JaxbartError
from jaxbart.config import PRESETS
from jaxbart.functional.params import parameter_shapes
from jaxbart.hub.checkpoint import Checkpoint, write_checkpoint
from jaxbart.hub.export import for_transformers
from jaxbart.hub.families import family_that_holds
from jaxbart.hub.settings import Settings
from jaxbart.nn.models import shape_for
from tests.support import FAMILIES, FIXTURES, family, reference, same_params

LISTED = reference("families/families.json")
NAMES = sorted(path.stem for path in FAMILIES.glob("*.npz"))


def module_logits(model, expected):
    ids, mask = expected["input_ids"], expected["attention_mask"]
    if len(model.config.sides) == 1:
        types = {"type_ids": expected["token_type_ids"]} if "token_type_ids" in expected else {}
        return model.module(ids, mask=mask, **types), mask
    shifted = np.insert(ids[:, :-1], 0, 2, axis=1)
    logits = model.module(ids, expected.get("decoder_input_ids", shifted), source_mask=mask)
    return logits, expected["labels"] >= 0 if "decoder_input_ids" in expected else mask


@pytest.mark.parametrize("name", NAMES)
def test_tokens_and_logits_agree(name):
    model, expected = jaxbart.load(FAMILIES / name), reference(f"families/{name}.npz")
    tokenizer, texts = (
        model._runtime.tokenizer,
        1 if model.config.head not in ("classifier", "span") else 2,
    )
    for pair, ids, mask in zip(
        LISTED["pairs"], expected["input_ids"], expected["attention_mask"], strict=True
    ):
        assert tokenizer.wrap(*map(tokenizer.words, pair[:texts])).ids == ids[mask > 0].tolist()
    logits, present = jax.jit(lambda: module_logits(model, expected))()
    present = np.asarray(present, bool) if logits.ndim == 3 else slice(None)
    assert_allclose(logits[present][..., :40], expected["logits"][present], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", LISTED["generated"])
def test_generated_tokens_agree(name):
    for options, expected in zip(LISTED["decodings"], LISTED["generated"][name], strict=True):
        assert [
            x.tokens for x in family(name).generate(LISTED["texts"], batch_size=2, **options)
        ] == expected


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_has_the_tensors_of_transformers_and_loads_again(name, tmp_path):
    family(name).save(tmp_path / "saved")
    again = jaxbart.load(tmp_path / "saved")
    assert again.config == family(name).config
    assert same_params(again.params, family(name).params)
    assert again.tokenize("The mill.") == family(name).tokenize("The mill.")
    ours, theirs = (
        load_file(x / "model.safetensors") for x in (tmp_path / "saved", FAMILIES / name)
    )
    renamed = {
        k.replace(".gamma", ".weight").replace(".beta", ".bias"): x for k, x in theirs.items()
    }
    for key, tensor in ours.items():
        unread = (
            2
            if ("position" in key and "bart" in name) or ("position" in key and "roberta" in name)
            else 0
        )
        assert np.array_equal(tensor[unread:], renamed[key][unread:]), key
    with pytest.raises(JaxbartError, match="already exists"):
        again.save(tmp_path / "saved")


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["gpt2", "flan-t5", "roberta", "mbart", "marian", "distilbert", "bert"]
)
def test_narrow_precisions_stay_close(name, precision):
    narrow, text = jaxbart.load(FAMILIES / name, precision=precision), LISTED["texts"][1]
    found, exact = (model.embed(text, normalize=True)[0] for model in (narrow, family(name)))
    assert found @ exact > 0.99
    assert not np.array_equal(found, exact)
    if name in ("gpt2", "flan-t5"):
        [result] = narrow.generate(text, max_new_tokens=4)
        assert_allclose(
            result.log_probs[0],
            family(name).generate(text, max_new_tokens=4)[0].log_probs[0],
            atol=0.3,
        )


@pytest.mark.parametrize("name", ["bart", "gpt2", "t5", "bert"])
def test_a_flax_msgpack_loads_like_its_safetensors(name, tmp_path):
    """The files are from the Flax classes of transformers 4: fixtures/make_flax.py."""
    shutil.copytree(FAMILIES / name, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    content = (FIXTURES / "flax" / f"{name}.msgpack").read_bytes()
    (tmp_path / "flax_model.msgpack").write_bytes(content)
    assert same_params(jaxbart.load(tmp_path).params, family(name).params)
    (tmp_path / "flax_model.msgpack").write_bytes(content[:999])
    with pytest.raises(JaxbartError, match="is damaged"):
        jaxbart.load(tmp_path)


def test_old_berts_say_gamma_and_beta(tmp_path):
    shutil.copytree(FAMILIES / "bert", tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for k, x in tensors.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    assert same_params(jaxbart.load(tmp_path).params, family("bert").params)


def test_roberta_and_gpt2_number_only_the_tokens_that_are_not_padding():
    ids = np.array([[5, 6, 7]])
    for name in ("roberta", "gpt2"):
        module = jaxbart.load(FAMILIES / name).module
        padded = module(np.array([[1, 1, 5, 6, 7]]), mask=np.array([[0, 0, 1, 1, 1]]))
        assert_allclose(padded[:, 2:], module(ids), atol=1e-5)


@pytest.mark.parametrize("config", [*PRESETS.values(), *(family(name).config for name in NAMES)])
def test_modules_have_the_shapes_that_the_loader_expects(config):
    config = replace(config, **{f"{side}_layers": 1 for side in config.sides})
    made = jax.eval_shape(lambda: shape_for(config)(config, rngs=nnx.Rngs(0)).params)
    assert jax.tree.map(np.shape, made) == jax.tree.map(np.shape, parameter_shapes(config))


def test_presets_are_saved_under_their_own_families():
    found = {name: family_that_holds(config).model_type for name, config in PRESETS.items()}
    assert [found[x] for x in ("bart-base", "bert-base", "gpt2", "t5-small")] == [
        "bart",
        "bert",
        "gpt2",
        "t5",
    ]


def test_the_original_transformer_is_exported_as_a_marian_that_computes_the_same(tmp_path):
    config = Config.preset(
        "transformer-tiny", d_model=12, encoder_layers=1, decoder_layers=1, init_std=0.3
    )
    params = jaxbart.nn.Bart(config, rngs=nnx.Rngs(0)).params
    params = jax.tree.map(
        lambda x: x + np.random.default_rng(x.size).normal(0, 0.1, x.shape), params
    )
    model = Checkpoint(params, Settings(config), None)
    write_checkpoint(tmp_path / "own", model)
    write_checkpoint(tmp_path / "exported", for_transformers(model))
    assert json.loads((tmp_path / "exported" / "config.json").read_text())["model_type"] == "marian"
    ids = np.array([[5, 9, 7, 2]])
    own, exported = (jaxbart.load(tmp_path / x).module(ids, ids) for x in ("own", "exported"))
    assert_allclose(own, exported, atol=1e-4)
    odd = replace(model, settings=Settings(replace(config, norm_epsilon=0.1)))
    with pytest.raises(JaxbartError, match="has this model's architecture"):
        for_transformers(odd)
