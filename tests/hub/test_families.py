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
from jaxbart.backends.cpu import has_kernels
from jaxbart.backends.kernels import Kernels
from jaxbart.config import PRESETS
from jaxbart.functional.int8 import RotatedMatrix
from jaxbart.functional.params import parameter_shapes
from jaxbart.hub.checkpoint import Checkpoint, write_checkpoint
from jaxbart.hub.export import for_transformers
from jaxbart.hub.families import family_that_holds
from jaxbart.hub.settings import Settings
from jaxbart.nn.models import module_class
from tests.support import FAMILIES, FIXTURES, family, reference, same_params, widened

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
        assert tokenizer.wrap(*map(tokenizer.text_ids, pair[:texts])).ids == ids[mask > 0].tolist()
    logits, present = jax.jit(lambda: module_logits(model, expected))()
    present = np.asarray(present, bool) if logits.ndim == 3 else slice(None)
    tolerance = 3e-4 if name == "umt5" else 1e-4  # Its wide heads' scores are large and unscaled.
    assert_allclose(logits[present][..., :40], expected["logits"][present], atol=tolerance, rtol=0)


# These two decode as M2M100 and Flan-T5 do, and compiling them again would show nothing new.
@pytest.mark.parametrize("name", sorted(LISTED["generated"].keys() - {"nllb", "mt5"}))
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
            2 if "position" in key and any(x in name for x in ("bart", "roberta", "mpnet")) else 0
        )
        one = np.float32(name == "t5gemma" and "norm" in key)  # Its norms compute with 1 + w.
        assert np.array_equal(tensor[unread:] + one, renamed[key][unread:] + one), key
    with pytest.raises(JaxbartError, match="already exists"):
        again.save(tmp_path / "saved")


REDUCED = ["gpt2", "flan-t5", "roberta", "mbart", "marian", "qwen3", "modernbert", "t5gemma"]


def assert_close_in(precision, name, tmp_path_factory):
    exact = widened(name, folder := tmp_path_factory.getbasetemp() / f"wide-{name}")
    reduced, text = jaxbart.load(folder, precision=precision), LISTED["texts"][1]
    if exact.config.head == "language":
        given = (text, "The mill.") if exact.config.has_encoder else text
        found, expected = (model.score([given])[0].log_probs for model in (reduced, exact))
    else:
        found, expected = (model.embed(text)[0] for model in (reduced, exact))
    assert 0 < np.abs(np.subtract(found, expected)).max() < 0.1


@pytest.mark.parametrize("name", REDUCED)
def test_bfloat16_stays_close(name, tmp_path_factory):
    assert_close_in("bfloat16", name, tmp_path_factory)


@pytest.mark.parametrize("name", REDUCED)
def test_int8_stays_close_in_the_kernels(name, tmp_path_factory, on_each_build, monkeypatch):
    weights, linear = [], Kernels.linear
    monkeypatch.setattr(Kernels, "linear", lambda *x: weights.append(type(x[2])) or linear(*x))
    assert_close_in("int8", name, tmp_path_factory)
    assert RotatedMatrix in weights or not has_kernels()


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
    made = jax.eval_shape(lambda: module_class(config)(config, rngs=nnx.Rngs(0)).params)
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


def with_config(folder, name, **changes):
    shutil.copytree(FAMILIES / name, folder)
    stored = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(stored))
    return jaxbart.load(folder)


@pytest.mark.parametrize(
    ("name", "changes", "field", "value"),
    [
        ("flan-t5", {"dense_act_fn": "gelu"}, "activation_function", "gelu"),
        ("t5", {"dense_act_fn": "silu"}, "activation_function", "silu"),
        ("flan-t5", {"feed_forward_proj": "gelu"}, "gated_feed_forward", True),
        ("mt5", {"tie_word_embeddings": True}, "scale_output", False),
        ("gpt2", {"num_attention_heads": 4}, "decoder_attention_heads", 4),
        ("bart", {"num_attention_heads": 4}, "encoder_attention_heads", 4),
        ("bert", {"hidden_act": "gelu_pytorch_tanh"}, "activation_function", "gelu_new"),
        ("bert-tokens", {"id2label": None, "num_labels": 5}, "head", "tokens"),
        ("bart-classifier", {"id2label": None}, "labels", ("LABEL_0", "LABEL_1", "LABEL_2")),
    ],
)
def test_a_key_that_changes_the_output_is_read_and_saved(tmp_path, name, changes, field, value):
    with_config(tmp_path / "changed", name, **changes).save(tmp_path / "saved")
    assert getattr(jaxbart.load(tmp_path / "saved").config, field) == value
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["model_type"] != "jaxbart"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mpnet", "relative_attention_num_buckets", 16),
        ("m2m100", "pad_token_id", 0),
        ("xlm-roberta-tokens", "is_decoder", True),
        ("gpt2-classifier", "is_causal", False),
        ("marian", "share_encoder_decoder_embeddings", False),
    ],
)
def test_a_key_that_is_not_implemented_is_refused(tmp_path, name, key, value):
    with pytest.raises(JaxbartError, match=key):
        with_config(tmp_path / "changed", name, **{key: value})


def test_a_regression_gives_its_values_also_once_saved(tmp_path):
    model = with_config(tmp_path / "changed", "bert-classifier", problem_type="regression")
    model.save(tmp_path / "saved")
    results = jaxbart.load(tmp_path / "saved").classify(LISTED["pairs"])
    found = [[x.scores[label] for label in model.config.labels] for x in results]
    assert_allclose(found, reference("families/bert-classifier.npz")["logits"], atol=1e-4)
    squashed = family("bert-classifier").classify(LISTED["pairs"])
    assert [x.logits for x in squashed] == [x.scores for x in results]


@pytest.mark.parametrize("name", NAMES)
def test_transformers_gives_a_saved_model_our_token_ids_for_pairs(name, tmp_path):
    from transformers import AutoTokenizer

    family(name).save(tmp_path / "saved")
    ours, pair = family(name)._runtime.tokenizer, LISTED["pairs"][1]
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")(*pair)
    wrapped = ours.wrap(*map(ours.text_ids, pair))
    assert wrapped.ids == theirs["input_ids"]
    assert wrapped.types == theirs.get("token_type_ids", [0] * len(wrapped.ids))


def test_gpt2_classifies_ids_by_the_last_that_is_not_padding():
    model, expected = family("gpt2-classifier"), reference("families/gpt2-classifier.npz")
    found = [
        list(map(x.logits.get, model.config.labels)) for x in model.classify(expected["input_ids"])
    ]
    assert_allclose(found, expected["logits"], atol=1e-4)


def test_t5s_encoder_loads_alone_and_a_missing_output_table_is_the_embedding(tmp_path):
    whole, tensors = family("mt5"), load_file(FAMILIES / "mt5" / "model.safetensors")
    folder = shutil.copytree(FAMILIES / "mt5", tmp_path / "model")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert same_params(jaxbart.load(folder).params["output"], whole.params["embedding"])
    save_file(
        {k: x for k, x in tensors.items() if "decoder" not in k}, folder / "model.safetensors"
    )
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"architectures": ["MT5EncoderModel"]}))
    expected = {name: whole.params[name] for name in ("embedding", "encoder")}
    assert same_params(jaxbart.load(folder).params, expected)
