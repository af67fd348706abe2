"""The folders and their vectors are from sentence-transformers: fixtures/make_checkpoints.py."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, TruncationWarning
from tests.support import FAMILIES, FIXTURES, ROOT, family, reference

ANSWERS = reference("checkpoints/answers.npz")
ARTICLE = (ROOT / "examples" / "article.txt").read_text().strip()
TEXTS = [*reference("families/families.json")["texts"][:2], ARTICLE]
pytestmark = pytest.mark.filterwarnings("ignore::jaxbart.TruncationWarning")


def sentence_model(folder, name="sentence-dense", files=None):
    for source in (FAMILIES / "bert-bare", FIXTURES / "checkpoints" / name):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    for file, content in (files or {}).items():
        (folder / file).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("name", ["sentence-dense", "sentence-poolings"])
def test_vectors_agree_before_and_after_saving(tmp_path, name):
    model = jaxbart.load(sentence_model(tmp_path / "first", name))
    model.save(tmp_path / "saved")
    for each in (model, jaxbart.load(tmp_path / "saved")):
        with pytest.warns(TruncationWarning, match=r"texts\[2\]: cut the last"):
            assert_allclose(each.embed(TEXTS, long="truncate"), ANSWERS[name], atol=1e-4)
    assert model.embed([]).shape == (0, ANSWERS[name].shape[1])


def test_settings_replace_the_checkpoints(tmp_path):
    model = jaxbart.load(sentence_model(tmp_path))
    plain = family("bert-bare").embed(TEXTS[0])
    for given in (TEXTS[0], model.tokenize(TEXTS[0])):
        found = model.embed([given], pooling="mean", normalize=False, prompt="")
        assert_allclose(found, plain[:, :6], atol=1e-5)
    assert_allclose(np.linalg.norm(model.embed(TEXTS[0], normalize=True)), 1, atol=1e-6)
    with pytest.raises(JaxbartError, match=r"reads at most 24.*--long truncate"):
        model.embed(ARTICLE[:200])


def test_the_earliest_layout_is_read_and_saved(tmp_path):
    files = {
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": True},
        "tokenizer_config.json": {"do_lower_case": False},
        "1_Pooling/config.json": {"pooling_mode_max_tokens": True},
    }
    folder = sentence_model(tmp_path / "old", "sentence-poolings", files)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "0_BERT").mkdir()
    for path in filter(lambda path: path.is_file(), list(folder.iterdir())):
        path.rename(folder / "0_BERT" / path.name)
    (folder / "modules.json").write_text(json.dumps([modules[0] | {"path": "0_BERT"}, modules[1]]))
    jaxbart.load(folder).save(tmp_path / "saved")
    found = jaxbart.load(tmp_path / "saved").embed(TEXTS, long="truncate")
    assert_allclose(found, ANSWERS["sentence-poolings"][:, 64:80], atol=1e-4)


def test_a_masked_language_class_without_its_head_only_embeds(tmp_path):
    stored = json.loads((FAMILIES / "bert" / "config.json").read_text())
    folder = sentence_model(tmp_path, files={"config.json": stored})
    assert jaxbart.load(folder).config.head == "none"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, "pooling_mode must be"),
        ({"1_Pooling/config.json": {"include_prompt": False}}, "include_prompt"),
        ({"2_Dense/config.json": {"out_features": 12, "use_residual": True}}, "use_residual"),
        ({"2_Dense/config.json": {"activation_function": "torch.nn.Mish"}}, "not 'Mish'"),
        ({"2_Dense/config.json": {"out_features": 5}}, "2_Dense: its tensors must be"),
        ({"sentence_bert_config.json": {"max_seq_length": "long"}}, "max_seq_length"),
        *(
            ({"sentence_bert_config.json": stored}, message)
            for stored, message in [
                ({"modality_config": {"text": {}, "message": {}}}, "through the chat template"),
                ({"modality_config": {"text": {"method": "get_text_features"}}}, "modality_config"),
                ({"transformer_task": "fill-mask"}, "transformer_task"),
                ({"tokenizer_args": {"add_eos_token": True}}, "tokenizer_args.add_eos_token"),
                ({"config_args": {"is_causal": False}}, "config_args.is_causal"),
                ({"model_kwargs": {"variant": "ema"}}, "model_kwargs.variant"),
                ({"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
            ]
        ),
        ({"modules.json": [{"path": "", "type": x} for x in ("a.B", "my.Pooling")]}, "my.Pooling"),
    ],
)
def test_embed_refuses_by_name_what_it_cannot_follow(tmp_path, files, message):
    model = jaxbart.load(sentence_model(tmp_path, files=files))
    with pytest.raises(JaxbartError, match=message):
        model.embed("Tide")
    assert len(model.embed("Tide", pooling="mean", prompt="")) == 1


@pytest.mark.parametrize("modules", [{"path": ""}, [{"path": "../other", "type": "a"}], [7]])
def test_a_malformed_list_of_modules_is_refused(tmp_path, modules):
    with pytest.raises(JaxbartError, match=r"modules\.json is damaged"):
        jaxbart.load(sentence_model(tmp_path, files={"modules.json": modules}))


def test_a_length_that_is_passed_on_to_the_tokenizer_is_followed(tmp_path):
    stored = {"max_seq_length": 99, "tokenizer_args": {"model_max_length": 8}, "model_args": {}}
    model = jaxbart.load(sentence_model(tmp_path, files={"sentence_bert_config.json": stored}))
    with pytest.raises(JaxbartError, match="reads at most 8"):
        model.embed(ARTICLE[:200])
