"""From rows of a file to packed batches, for each task."""

import itertools
import json

import jax
import numpy as np
import pytest
import sentencepiece
from numpy.testing import assert_allclose

from jaxbart import Config, JaxbartError, TruncationWarning, training
from jaxbart.engine.examples import IGNORED, pad_examples
from jaxbart.tokenize import sentences
from jaxbart.training import Recipe
from jaxbart.training.data import pipeline
from jaxbart.training.data.corpus import Corpus, write_corpus
from jaxbart.training.data.pipeline import Source
from jaxbart.training.data.vocabulary import learn_tokenizer
from jaxbart.training.objectives import objective_for
from tests.support import ROOT, family, reference, same_params, write_rows

ARTICLE = ROOT / "examples" / "article.txt"
PAIRS = reference("families/families.json")["pairs"]
loss_of = jax.jit(training.loss, static_argnums=1)


def prepare(folder, name, path, **settings):
    runtime, recipe = (
        family(name)._runtime,
        Recipe(model=name, train=path, out="unused", **settings),
    )
    objective = objective_for(recipe)(recipe, runtime.settings, runtime.tokenizer)
    write_corpus(folder / "corpus", objective.stored(objective.records(recipe, recipe.train), "a"))
    return objective, Corpus(folder / "corpus")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("t5", {"task": "seq2seq", "source_field": "text", "target_field": "second"}),
        ("marian", {"task": "seq2seq", "source_field": "text", "target_field": "second"}),
        ("bert-classifier", {"task": "classify", "pair_field": "second"}),
        ("bart-classifier", {"task": "classify", "pair_field": "second"}),
    ],
)
def test_a_packed_batch_has_the_loss_of_transformers(tmp_path, name, settings):
    labels = ["neutral", "contradiction", "contradiction", "neutral"]
    rows = [{"text": a, "second": b, "label": x} for (a, b), x in zip(PAIRS, labels, strict=True)]
    objective, corpus = prepare(
        tmp_path, name, write_rows(tmp_path / "rows.jsonl", rows), **settings
    )
    [batch] = pipeline.validation_batches(
        corpus,
        objective.drawn,
        pipeline.PackedShape(3, dict.fromkeys(corpus.total.keys() & {"source", "target"}, 300)),
        range(3),
    )
    assert batch.last.examples.max() > 1
    assert_allclose(
        loss_of(family(name).params, family(name).config, batch),
        reference(f"families/{name}.npz")["loss"],
        atol=1e-4,
    )


@pytest.mark.parametrize("name", ["bert-span", "roberta", "gpt2"])
def test_the_other_losses_are_those_of_transformers(name):
    expected, examples = reference(f"families/{name}.npz"), []
    for row, length in enumerate(expected["attention_mask"].sum(-1)):
        ids = expected["input_ids"][row, :length]
        examples.append(
            {"target": ids[:-1], "labels": ids[1:]}
            if name == "gpt2"
            else {"source": ids, "labels": ids}
        )
        if name == "bert-span":
            marks = sum(
                bit * (np.arange(length) == expected[f"{x}_positions"][row])
                for bit, x in ((1, "start"), (2, "end"))
            )
            examples[-1] |= {
                "types": expected["token_type_ids"][row, :length],
                "labels": np.where(marks, marks, IGNORED),
            }
    batch = pad_examples(examples, 5, {"target" if name == "gpt2" else "source": 160})
    assert_allclose(
        loss_of(family(name).params, family(name).config, batch), expected["loss"], atol=1e-4
    )


def test_a_span_is_labelled_in_the_windows_that_hold_it(tmp_path):
    row = {
        "question": "the",
        "context": "the " * 30 + "mill pond" + " the" * 30,
        "answers": "mill pond",
    }
    objective, corpus = prepare(
        tmp_path, "bert-span", write_rows(tmp_path / "a.jsonl", [row]), task="span", max_length=24
    )
    marked = [
        (x["source"], np.flatnonzero(x["labels"] != IGNORED))
        for x in map(corpus.__getitem__, range(len(corpus)))
    ]
    assert {objective.tokenizer.decode(ids[at[0] : at[-1] + 1].tolist()) for ids, at in marked} == {
        "",
        "mill pond",
    }


@pytest.mark.parametrize(
    ("name", "task"), [("bart", "denoise"), ("roberta", "masked-lm"), ("gpt2", "causal-lm")]
)
def test_a_text_is_cut_into_blocks_with_nothing_dropped(tmp_path, name, task):
    objective, corpus = prepare(tmp_path, name, ARTICLE, task=task, max_length=100)
    blocks = [corpus[index] for index in range(len(corpus))]
    ids = [[*x["target"][:1], *x["labels"]] if task == "causal-lm" else x["source"] for x in blocks]
    assert (
        objective.tokenizer.decode(np.concatenate(ids).tolist()).split()
        == ARTICLE.read_text().split()
    )
    assert max(corpus.longest.values()) <= 100


def test_masked_lm_hides_its_share_in_berts_three_ways(tmp_path):
    objective, corpus = prepare(tmp_path, "roberta", ARTICLE, task="masked-lm")
    drawn = [objective.drawn(corpus[0], np.random.default_rng(seed)) for seed in range(300)]
    ids, labels = (np.stack([x[name] for x in drawn]) for name in ("source", "labels"))
    chosen = labels != IGNORED
    assert not chosen[:, [0, -1]].any()
    shares = [
        chosen.mean(),
        (ids[chosen] == objective.tokenizer.mask_id).mean(),
        (ids == labels)[chosen].mean(),
    ]
    assert_allclose(shares, [0.15, 0.8, 0.1], atol=0.02)


def test_batches_resume_from_any_position_and_each_epoch_has_new_noise(tmp_path):
    objective, corpus = prepare(tmp_path, "bart", ARTICLE, task="denoise", max_length=40)
    shape = pipeline.batch_shape([Source(corpus)], 200)
    batches, resumed = (
        iter(
            pipeline.training_batches(
                [Source(corpus)], [objective.drawn], shape, 1, range(shape.rows)
            )
        )
        for _ in range(2)
    )
    seen = list(itertools.islice(batches, 25))
    resumed.set_state(batches.get_state())
    assert same_params(list(itertools.islice(batches, 25)), list(itertools.islice(resumed, 25)))
    assert len({row.tobytes() for batch in seen for row in batch.source.ids}) > 2 * len(corpus)


def test_a_process_draws_only_its_own_rows_of_the_same_batches(tmp_path, monkeypatch):
    objective, corpus = prepare(tmp_path, "bart", ARTICLE, task="denoise", max_length=40)
    shape, draw, draws = pipeline.batch_shape([Source(corpus)], 256), objective.drawn, []
    monkeypatch.setattr(objective, "drawn", lambda *x: draws.append(x) or draw(*x))

    def first_batch(rows):
        batches = iter(
            pipeline.training_batches([Source(corpus)], [objective.drawn], shape, 1, rows)
        )
        draws.clear()
        return next(batches)

    whole, share = first_batch(range(4)), first_batch([2, 3])
    assert same_params(share, jax.tree.map(lambda x: x[2:], whole))
    assert len(draws) == share.target.examples.max(-1).sum() > 0


@pytest.mark.parametrize("epochs", [0.5, 3])
def test_epochs_are_the_fewest_steps_that_hold_them(tmp_path, epochs):
    objective, corpus = prepare(tmp_path, "bart", ARTICLE, task="denoise", max_length=24)
    shape = pipeline.batch_shape([Source(corpus)], 128)
    batches = pipeline.training_batches(
        [Source(corpus)], [objective.drawn], shape, 1, range(shape.rows)
    )
    steps = pipeline.steps_for(epochs, [Source(corpus)], shape, 1)
    counts = [x.target.examples.max(-1).sum() for x in itertools.islice(batches, steps)]
    assert sum(counts[:-1]) < epochs * len(corpus) <= sum(counts)


def test_a_prefix_goes_before_each_source_and_control_tokens_are_read_on_request(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"source": "The</s>mill", "target": "a"}])
    objective, corpus = prepare(tmp_path, "bart", path, source_prefix="the ", special_tokens=True)
    ids = objective.tokenizer.text_ids
    assert corpus[0]["source"].tolist() == [0, *ids("the The"), 2, *ids("mill"), 2]


@pytest.mark.parametrize(("long", "count"), [("truncate", 2), ("skip", 1)])
def test_a_long_example_is_refused_by_line_or_counted(tmp_path, long, count):
    path = write_rows(
        tmp_path / "a.jsonl", [{"source": x, "target": "a"} for x in ("a", "x" * 200)]
    )
    with pytest.warns(TruncationWarning, match="1 texts of over 160"):
        assert len(prepare(tmp_path, "bart", path, long=long)[1]) == count
    (tmp_path / "again").mkdir()
    with pytest.raises(JaxbartError, match=r"line 2: it has 202 tokens.*--long skip"):
        prepare(tmp_path / "again", "bart", path)


def test_a_learnt_vocabulary_splits_text_as_sentencepiece_does_with_barts_ids(tmp_path):
    text = ARTICLE.read_text()
    tokenizer = learn_tokenizer([text], Config.preset("transformer-tiny"), 0)
    tokenizer.save(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "sentencepiece.model"))
    for sample in (text, " The  \ufb01rst\u00a0mill ", "東京 opens"):
        assert tokenizer.text_ids(sample) == theirs.encode(sample)
    assert list(map(tokenizer.name, range(5))) == ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    assert learn_tokenizer(["ab"], Config.preset("transformer-tiny"), 0).size < 20
    with pytest.raises(JaxbartError, match="vocab_size=N"):
        learn_tokenizer([text], Config.preset("transformer-tiny", vocab_size=9), 0)


def examples_of(name, path, **settings):
    runtime = family(name)._runtime
    recipe = Recipe(model=name, train=path, out="unused", **settings)
    objective = objective_for(recipe)(recipe, runtime.settings, runtime.tokenizer)
    return list(objective.stored(objective.records(recipe, recipe.train), "a"))


@pytest.mark.parametrize(
    ("name", "start", "opening", "end"),
    [("t5gemma", 2, [], 1), ("t5", 0, [], 1), ("bart", 2, [0], 2)],
)
def test_a_target_has_one_start_and_one_end(tmp_path, name, start, opening, end):
    tokenizer = family(name).tokenizer
    targets = ["cold", f"cold{tokenizer.name(end)}"]
    path = write_rows(tmp_path / "rows.jsonl", [{"source": "hot", "target": x} for x in targets])
    ids = [*opening, *tokenizer.text_ids("cold")]
    for example in examples_of(name, path, special_tokens=True):
        assert (example["target"], example["labels"]) == ([start, *ids], [*ids, end])
    if name == "t5gemma":
        [restored] = examples_of(
            name, path, task="denoise", noise="deletion", source_field="source"
        )[:1]
        assert restored["labels"] == [*tokenizer.text_ids("hot"), end]


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("suffix", [".jsonl", ".txt"])
def test_a_language_model_learns_the_ids_of_the_text_as_it_stands(
    tmp_path, monkeypatch, name, suffix
):
    monkeypatch.setattr(sentences, "_CHARACTERS_AT_ONCE", 20)
    text, path = "It ends.\nThen more.\n\n  Bye. A mill!\n" * 2, tmp_path / f"text{suffix}"
    path.write_text(text if suffix == ".txt" else json.dumps({"text": text}), newline="\r\n")
    tokenizer, [end] = family(name).tokenizer, family(name).options().eos_token_id
    for limit in (160, 12):
        examples = examples_of(name, path, task="causal-lm", max_length=limit)
        blocks = [[*x["target"], x["labels"][-1]][len(tokenizer.opening) :] for x in examples]
        assert sentences.join(blocks) == [*tokenizer.text_ids(text), end]
