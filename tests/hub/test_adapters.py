"""The adapters and their logits are from PEFT: fixtures/make_checkpoints.py."""

import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxbart
from jaxbart import JaxbartError
from jaxbart.hub.checkpoint import read_config
from tests.support import FAMILIES, FIXTURES, ROOT, reference, same_params

ANSWERS = reference("checkpoints/answers.npz")


def adapter(tmp_path, name, tensors=None, **changes):
    folder = shutil.copytree(FIXTURES / "checkpoints" / name, tmp_path / "adapter")
    path, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    base = {"base_model_name_or_path": str(FAMILIES / name.partition("-")[0])}
    path.write_text(json.dumps(json.loads(path.read_text()) | base | changes))
    if tensors:
        save_file(load_file(weights) | tensors, weights)
    return folder


@pytest.mark.parametrize("name", ["bart-rank-patterns", "gpt2-dora", "roberta-new-head"])
def test_a_merged_adapter_gives_the_logits_of_peft(tmp_path, name):
    folder = adapter(tmp_path, name)
    model = jaxbart.load(folder)
    inputs = [ANSWERS["ids"]] * len(model.config.sides)
    logits = jax.jit(lambda module: module(*inputs))(model.module)
    assert_allclose(logits[..., :40], ANSWERS[name], atol=1e-4)
    assert read_config(folder) == model.config
    model.save(tmp_path / "merged")
    again = jaxbart.load(tmp_path / "merged")
    assert same_params(again.params, model.params)
    assert again.tokenize("The mill.") == model.tokenize("The mill.")


def test_a_config_beside_the_adapter_names_its_labels(tmp_path):
    folder = adapter(tmp_path, "roberta-new-head")
    stored = json.loads((FAMILIES / "roberta" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"id2label": dict(enumerate("abcd"))}))
    assert jaxbart.load(folder).config.labels == ("a", "b", "c", "d")


def test_embeddings_that_were_saved_with_more_tokens_replace_the_bases(tmp_path):
    table = np.ones((303, 16), np.float32)
    names = ("base_model.model.transformer.wte.weight", "base_model.model.lm_head.weight")
    pair = {
        f"base_model.model.transformer.h.0.mlp.c_fc.lora_{part}.weight": np.zeros(shape, np.float32)
        for part, shape in (("A", (2, 16)), ("B", (64, 2)))
    }
    folder = adapter(tmp_path, "gpt2-dora", use_dora=False)
    save_file(pair | dict.fromkeys(names, table), folder / "adapter_model.safetensors")
    assert np.array_equal(jaxbart.load(folder).params["embedding"]["weight"], table)


def test_a_pooler_that_was_never_saved_is_named_as_the_cause(tmp_path):
    """As with `all-linear` on a BERT that was saved without it: it was random during training."""
    shapes = {
        "bert.pooler.dense.lora_A.weight": (2, 16),
        "bert.pooler.dense.lora_B.weight": (16, 2),
        "classifier.weight": (2, 16),
        "classifier.bias": (2,),
    }
    tensors = {f"base_model.model.{k}": np.ones(shape, np.float32) for k, shape in shapes.items()}
    folder = adapter(tmp_path, "roberta-new-head", base_model_name_or_path=str(FAMILIES / "bert"))
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(JaxbartError, match=r"nor its base model has pooler, so .* random weights"):
        jaxbart.load(folder)
    pooler = {"weight": np.eye(16, dtype=np.float32), "bias": np.zeros(16, np.float32)}
    tensors |= {f"base_model.model.bert.pooler.dense.base_layer.{k}": x for k, x in pooler.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    assert np.array_equal(jaxbart.load(folder).params["head"]["dense"]["weight"], np.eye(16) + 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "cannot merge peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'; call `merge_and_unload`"),
        ({"layer_replication": [[0, 1]]}, "cannot merge layer_replication"),
        ({"some_future_variant": True}, "cannot merge some_future_variant"),
        ({"lora_alpha": "5"}, "lora_alpha must be a number"),
        ({"alpha_pattern": {"(": 1}}, "malformed key"),
        ({"use_dora": True}, "do not fit"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path must be"),
        ({"base_model_name_or_path": "./gone"}, "is an adapter.*no model folder ./gone"),
        ({"base_model_name_or_path": str(FAMILIES / "t5")}, "not made for its base model"),
        ({"base_model_name_or_path": str(FIXTURES / "tiny-bart")}, "do not fit the shape"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(JaxbartError, match=message):
        jaxbart.load(adapter(tmp_path, "bart-rank-patterns", **changes))


def test_a_chat_template_beside_an_adapter_joins_the_bases_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    folder = shutil.copytree(FIXTURES / "checkpoints" / "gpt2-dora", tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    tokenizer = jaxbart.load(folder).tokenizer
    assert tokenizer.chat_ids([{"role": "user", "content": "Tide"}]) == tokenizer.encode("Q: Tide")
