"""Llama, Qwen3, ModernBERT, T5Gemma and UMT5, beyond what test_families.py checks for all.

fixtures/make_modern.py recorded the answers of transformers.
"""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxbart
from jaxbart import Config, JaxbartError, training
from jaxbart.hub.families import FAMILIES as TABLES
from jaxbart.hub.families import family_that_holds
from jaxbart.tokenize.byte_tokens import ByteGaps
from jaxbart.tokenize.tokenizer_files import read_tokenizer
from tests.hub.test_families import LISTED, with_config
from tests.support import FAMILIES, family, reference, write_rows
from tests.tokenize.layouts import learnt
from tests.tokenize.peer import differences

RECORDED = reference("modern.json")
pytestmark = pytest.mark.filterwarnings("ignore:A text contains the control token")


def stored_config(name):
    return json.loads((FAMILIES / name / "config.json").read_text())


@pytest.mark.parametrize("variant", RECORDED["variants"], ids=lambda x: x["name"])
def test_rotary_scalings_and_older_spellings_agree_and_are_saved(tmp_path, variant):
    model = with_config(tmp_path / "changed", variant["name"], **variant["changes"])
    logits = jax.jit(lambda module: module(np.array(RECORDED["ids"])))(model.module)
    assert_allclose(logits[-1, :12], variant["logits"], atol=1e-4)
    model.save(tmp_path / "saved")
    assert jaxbart.load(tmp_path / "saved").config == model.config != family(variant["name"]).config
    assert transformers.AutoConfig.from_pretrained(tmp_path / "saved").model_type == variant["name"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "rope_type must be.*longrope"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 1}}, "alpha"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": "2"}}, "factor must be a number"),
        ("llama", {"rope_scaling": [1]}, "rope_scaling must be an object"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"mlp_bias": True}, "mlp_bias must be the same as attention_bias"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("qwen3", {"use_sliding_window": False}, "no sliding_window is in use"),
        ("modernbert", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        ("t5gemma", {"decoder": {"hidden_size": 64}}, "differ in"),
        ("t5gemma", {"encoder": {"attention_bias": True}}, "encoder: attention_bias"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(name, changes, message):
    with pytest.raises(JaxbartError, match=message):
        TABLES[name].read_config(stored_config(name) | changes)


@pytest.mark.parametrize("name", ["llama", "qwen3", "modernbert", "t5gemma"])
@given(data=st.data())
def test_a_config_with_any_value_is_read_or_refused(name, data):
    stored = stored_config(name)
    place = stored.get(data.draw(st.sampled_from(["encoder", "decoder"])), stored)
    values = st.sampled_from([None, -1, 0, 2.5, "x", [], [[]], {"a": None}, True])
    place |= data.draw(st.dictionaries(st.sampled_from(sorted(place)), values, max_size=3))
    try:
        config = TABLES[name].read_config(stored)
    except JaxbartError:
        return
    assert family_that_holds(config, TABLES[name]) is TABLES[name]


@pytest.mark.parametrize(
    ("config", "holder"),
    [
        (Config.preset("modern-tiny", encoder_layers=0, decoder_windows=[0, 9]), "qwen3"),
        (Config.preset("modern-tiny", encoder_layers=0, query_key_norm=False), "llama"),
        (Config.preset("t5-small", relative_bias_per_layer=True), "umt5"),
        (Config.preset("bart-base", encoder_windows=[8]), "jaxbart"),
        (Config.preset("bart-base", decoder_key_value_heads=4), "jaxbart"),
        (replace(family("t5gemma").config, decoder_windows=[3, 4]), "jaxbart"),
    ],
)
def test_a_model_is_saved_under_a_family_only_if_that_computes_the_same(config, holder):
    assert family_that_holds(config).model_type == holder


@pytest.mark.parametrize("name", ["llama", "t5gemma", "umt5"])
def test_the_loss_and_its_gradients_agree(name):
    model, expected = family(name), reference(f"families/{name}.npz")
    sources = [model.tokenize(source) for source, _ in LISTED["pairs"]]
    if model.config.has_encoder:
        targets = [row[row >= 0].tolist() for row in expected["labels"]]
        start = model.options().decoder_start_token_id
        batch = training.seq2seq_batch(model.config, sources, targets, start)
    else:
        ids, mask = expected["input_ids"], expected["attention_mask"]
        tokens = jaxbart.layers.tokens.Tokens.padded(model.config, ids[:, :-1], mask[:, 1:])
        batch = training.Batch(None, tokens, np.where(mask[:, 1:], ids[:, 1:], -100))
    both = jax.jit(jax.value_and_grad(training.loss), static_argnums=1)
    loss, gradients = both(model.params, model.config, batch)
    assert_allclose(loss, expected["loss"], atol=1e-4)
    layout, tensors = TABLES[name].layout(model.config, TABLES[name].prefix), {}
    for stored, gradient in zip(*map(jax.tree.leaves, (layout, gradients)), strict=True):
        replace(stored, offset=0).to_file(np.asarray(gradient), tensors)
    for key, tensor in tensors.items():
        assert_allclose(np.linalg.norm(tensor), expected[f"gradient norm {key}"], rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", {"task": "causal-lm", "lora_rank": 2}),
        ("modernbert", {"task": "classify"}),
    ],
)
@pytest.mark.usefixtures("quick_shuffle")
def test_a_fine_tuned_model_has_learnt_and_is_still_of_its_family(tmp_path, name, settings):
    rows = [
        {"source": text, "target": "ab"[index % 2]} for index, text in enumerate(LISTED["texts"])
    ]
    fields = {"source_field": "source"} | ({"target_field": "target"} if name != "qwen3" else {})
    recipe = training.Recipe(
        model=str(FAMILIES / name),
        train=write_rows(tmp_path / "rows.jsonl", rows),
        out=tmp_path / "run",
        **{"steps": 20, "learning_rate": 0.01, "batch_tokens": 320} | fields | settings,
    )
    folder = training.train(recipe)
    assert transformers.AutoConfig.from_pretrained(folder).model_type == name
    tuned = jaxbart.load(folder)
    if name == "qwen3":
        [before], [after] = (model.score(LISTED["texts"][1]) for model in (family(name), tuned))
        assert sum(after.log_probs) > sum(before.log_probs) + 10
    else:
        assert [x.label for x in tuned.classify(LISTED["texts"])] == list("ababab")


def test_an_embedder_made_from_a_language_model_pools_its_last_token(tmp_path):
    """As Qwen3's are: the class of the language model, with no output matrix."""
    folder = shutil.copytree(FAMILIES / "qwen3", tmp_path / "model")
    stored = stored_config("qwen3") | {"tie_word_embeddings": False}
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling").mkdir()
    for file, content in {
        "config": stored,
        "modules": modules,
        "1_Pooling/config": pooling,
    }.items():
        (folder / f"{file}.json").write_text(json.dumps(content))
    jaxbart.load(folder).save(tmp_path / "saved")
    model, expected = jaxbart.load(tmp_path / "saved"), reference("families/qwen3.npz")
    assert model.config.head == "none"
    logits = model.embed(LISTED["texts"][:4]) @ np.float32(model.params["embedding"]["weight"]).T
    last = expected["attention_mask"].sum(1) - 1
    assert_allclose(logits[:, :40], expected["logits"][np.arange(4), last], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("qwen3", {"add_prefix_space": True}),
        ("qwen3", {}),
        ("t5gemma", {}),
        ("modernbert", {"tokenizer_class": "LlamaTokenizer"}),
    ],
)
def test_tokenizers_agree(tmp_path, name, settings):
    shutil.copytree(FAMILIES / name, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "tokenizer_config.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert differences(read_tokenizer(tmp_path), theirs) == {}


def test_llamas_tokenizer_from_its_sentencepiece_model_alone(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenizer.model").write_bytes(learnt("bpe"))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert differences(read_tokenizer(tmp_path), theirs) == {}


@pytest.mark.checkpoint
def test_smollm2_chats_as_in_transformers():
    model, expected = jaxbart.load("HuggingFaceTB/SmolLM2-135M-Instruct"), RECORDED["chat"]
    assert model.tokenizer.chat_ids(expected["messages"]) == expected["prompt"]
    greedy, beams = (
        model.chat(expected["messages"], max_new_tokens=24, num_beams=x)[0] for x in (1, 3)
    )
    assert [greedy.tokens, beams.tokens] == expected["replies"]
    assert greedy.text == expected["text"]


@pytest.mark.checkpoint
def test_modernbert_fills_a_mask_past_512_tokens_as_in_transformers():
    model, expected = jaxbart.load("answerdotai/ModernBERT-base"), RECORDED["filling"]
    [found] = model.fill_mask(expected["text"])
    assert expected["length"] > 512
    assert [x.ids[0] for x in found.candidates] == expected["ids"]
    assert_allclose([x.score for x in found.candidates], expected["scores"], atol=1e-4)


@pytest.mark.parametrize("kind", ["yarn", "llama3"])
def test_the_original_length_at_the_top_of_a_config_wins_as_in_transformers(tmp_path, kind):
    key = "original_max_position_embeddings"
    rope = {"rope_type": kind, "factor": 4.0, key: 80, "rope_theta": 1e4}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    model = with_config(tmp_path / "model", "llama", rope_parameters=rope, **{key: 40})
    theirs = transformers.AutoConfig.from_pretrained(tmp_path / "model")
    theirs.standardize_rope_params()  # As it does before it computes the frequencies.
    assert model.config.rotary_original_positions == theirs.rope_parameters[key] == 40


def test_a_heads_activation_matters_only_if_there_is_a_head(tmp_path):
    changes = {"classifier_activation": "silu", "architectures": ["ModernBertModel"]}
    with pytest.raises(JaxbartError, match="classifier_activation must be"):
        with_config(tmp_path / "model", "modernbert", **changes)
    tensors = load_file(path := tmp_path / "model" / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if name.startswith("model.")}, path)
    assert jaxbart.load(path.parent).config.head == "none"


def test_a_negative_pad_id_is_none(folder):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token_id": -1}))
    assert jaxbart.load(folder).options().padding_id is None


@pytest.mark.parametrize("name", ["llama", "t5gemma"])
def test_a_vocabulary_that_lacks_bytes_is_filled_in_for_tokenizers_1(name):
    """That version refuses it otherwise. .ci/try_wheel.py runs the real one."""
    description = json.loads((FAMILIES / name / "tokenizer.json").read_text())
    gaps = ByteGaps(description, fills=True)
    assert all(f"<0x{byte:02X}>" in gaps.model["vocab"] for byte in range(256))
    filled, own = (
        tokenizers.Tokenizer.from_str(json.dumps(description | {"model": model}))
        for model in (gaps.model, description["model"])
    )
    for text in ("The 東京 mill", "é", "a\tb<|im_end|>"):
        assert gaps.without_stand_ins(filled.encode(text).ids) == own.encode(text).ids
