"""Conversations, preferences and rewards, with or without an encoder."""

import json
import math
import shutil
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pyarrow
import pyarrow.parquet
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxbart
from examples import recurrent
from jaxbart import JaxbartError, training
from jaxbart.engine.examples import (
    IGNORED,
    as_alternatives,
    continued,
    pack_rows,
    pad_examples,
    teacher_forced,
)
from jaxbart.layers.context import Context
from jaxbart.layers.transformer import as_model
from jaxbart.training import Recipe
from jaxbart.training.objectives import objective_for
from jaxbart.training.run.history import read_metrics
from jaxbart.training.step import losses
from jaxbart.training.trainer import Trainer
from tests.support import (
    FAMILIES,
    FOUR_DEVICES,
    ROOT,
    family,
    python,
    reference,
    same_params,
    write_rows,
)
from tests.training.runs import signalling_at

RECORDED = reference("post-training.json")
PAIRS = RECORDED["preferences"]["rows"]
pytestmark = pytest.mark.usefixtures("quick_shuffle")


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def recipe(folder, rows, model="llama", **settings):
    path = rows if not isinstance(rows, list) else write_rows(folder / "rows.jsonl", rows)
    usual = {"task": "chat", "out": folder / "run", "batch_tokens": 96}
    return Recipe(model=FAMILIES / model, train=path, **usual | settings)


def prepared(asked, model="llama", template=None):
    """The objective, and the examples that it stores."""
    start, kind = family(model)._runtime.checkpoint, objective_for(asked)
    if template:
        start = replace(start, tokenizer=start.tokenizer.with_chat_template(template))
    start = kind.adapt(asked, start)
    objective = kind(asked, start.settings, start.tokenizer)
    return objective, list(objective.stored(kind.records(asked, asked.train), "rows"))


def learnt_texts(objective, examples):
    tokenizer = objective.tokenizer
    spelt = (
        "".join(map(tokenizer.name, (x for x in y["labels"] if x != IGNORED))) for y in examples
    )
    return [text.replace("▁", " ").replace("Ġ", " ") for text in spelt]


@pytest.mark.parametrize("name", RECORDED)
def test_the_loss_and_the_gradient_are_those_of_trl(name, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 40_000)  # As with a large vocabulary.
    case, model, sgd = RECORDED[name], family("llama"), optax.sgd(1.0)
    reward = {"reward": lambda *_: np.ravel(case["rewards"])} if "rewards" in case else {}
    settings = {"task": case["task"], **case.get("settings", {}), **reward}
    objective, examples = prepared(recipe(tmp_path, case["rows"], **settings))
    examples = [{name: np.atleast_1d(x) for name, x in each.items()} for each in examples]
    if reward:
        examples, _ = objective.rollout(examples, case["samples"])
    lengths = {"target": 128, "present": 3} | ({"source": 32} if "source" in examples[0] else {})
    batch = pack_rows([examples], lengths, examples[0])
    step = jax.jit(
        partial(training.train_step, config=model.config, optimizer=sgd, objective=objective)
    )
    for expected in case["steps"]:
        params = jax.tree.map(partial(np.multiply, np.float32(expected["scale"])), model.params)
        state = training.TrainState.create(params, sgd, jax.random.key(0))
        state, found = step(state, batch, reference=model.params)
        assert found["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
        before, after = (
            x["decoder"]["layers"][0]["feed_forward"]["contract"] for x in (params, state.params)
        )
        gradient = (before["weight"] - after["weight"])[0]
        assert_allclose(gradient, expected["first_row_of_gradient"], atol=2e-4)


@pytest.mark.parametrize("kind", ["rotary", "windows", "recurrent"])
def test_answers_that_share_a_prompt_score_as_they_do_alone(kind):
    config = family("gpt2" if kind == "windows" else "qwen3").config
    config = replace(config, decoder_windows=(3,)) if kind == "windows" else config
    module = recurrent.build(config) if kind == "recurrent" else None
    module = module or as_model(jaxbart.functional.init(config, jax.random.key(0)), config)
    groups = [([5, 6, 7, 8], [[9, 10, 11], [12]]), ([13], [[14], [15, 16]])]
    shared = [
        as_alternatives([teacher_forced(x, y, x[-1]) for y in answers]) | {"present": [1]}
        for x, answers in groups
    ]
    packed = pack_rows([shared], {"source": 8, "target": 8, "present": 2}, shared[0])
    alone = pad_examples([continued(x, y) for x, each in groups for y in each], 4, {"target": 8})

    @jax.jit
    def scores(module, batch):
        return training.Learner(module, Context(remat=True)).example_log_probs(batch)

    assert_allclose(scores(module, packed).ravel(), scores(module, alone)[:, 0], rtol=1e-5)


EACH = "{% for x in messages %}"
TEMPLATES = {
    "ends each turn": (None, ["yes.<|im_end|>no.<|im_end|>"]),
    "marks no end": (
        EACH
        + "{{ x.role }}: {{ x.content }},{% endfor %}{{ 'assistant:' * add_generation_prompt }}",
        [" yes.,</s>", " no.,</s>"],
    ),
    "rewrites the past": (
        EACH + "{{ x.content if loop.last or x.role == 'user' else '-' }}</s>{% endfor %}",
        ["yes.</s>", "no.</s>"],
    ),
    "asks in other words": (
        EACH + "{{ x.content }}</s>{% endfor %}{{ 'Think:' * add_generation_prompt }}",
        ["yes.</s>", "no.</s>"],
    ),
}


@pytest.mark.filterwarnings("ignore:.*im_end")
@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_answers_and_their_ends_are_learnt_after_the_prompts_that_chat_gives(kind, tmp_path):
    messages, (template, expected) = (
        said("Is it?", "yes.", "Is <|im_end|>?", "no."),
        TEMPLATES[kind],
    )
    objective, examples = prepared(recipe(tmp_path, [{"messages": messages}]), template=template)
    assert [x.strip() for x in learnt_texts(objective, examples)] == [x.strip() for x in expected]
    for example, count in zip((examples[0], examples[-1]), (1, 3), strict=True):
        prompt = objective.tokenizer.chat_ids(messages[:count])
        assert example["target"][: len(prompt)] == prompt
        assert example["labels"][len(prompt) - 2] == IGNORED != example["labels"][len(prompt) - 1]


@given(
    *[st.text("ab .\n", min_size=1, max_size=6).filter(str.strip)] * 2,
    st.sampled_from(["gpt2", "llama"]),
)
def test_a_completion_follows_the_ids_that_generate_reads_and_spells_its_text(prompt, text, name):
    asked, start = Recipe(task="chat", model=name, train="a", out="a"), family(name)._runtime
    objective = objective_for(asked)(asked, start.settings, start.tokenizer)
    [(ids, answer)] = objective.turns(prompt, text + start.tokenizer.name(objective.ends[0]), {})
    assert ids == family(name).tokenize(prompt)
    assert answer.index(objective.ends[0]) == len(answer) - 1
    assert start.tokenizer.continuing().decode(answer) == text


def test_every_form_of_file_gives_the_same_examples(tmp_path):
    rows = [{"messages": said("Is it?", "Yes."), "chat_template_kwargs": {"terse": False}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    cell = json.dumps(rows[0]["messages"]).replace('"', '""')
    (tmp_path / "rows.csv").write_text(f'Messages,n\r\n"{cell}",1\r\n', "utf-8-sig")
    apart = [{"prompt": said("Is it?"), "completion": x} for x in ("Yes.", said("", "Yes.")[1:])]
    files = [rows, tmp_path / "rows.parquet", tmp_path / "rows.csv", apart[:1], apart[1:]]
    first, *others = (prepared(recipe(tmp_path, x))[1] for x in files)
    assert others == [first] * 4


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_a_long_example_is_cut_to_the_limit_and_keeps_an_answer(model, tmp_path):
    rows = [{"prompt": "The mill. " * n, "completion": " It is." * (21 - n)} for n in (1, 20)]
    asked = recipe(tmp_path, rows, max_length=16, long="truncate")
    with pytest.warns(jaxbart.TruncationWarning, match="cut 2 texts"):
        objective, examples = prepared(asked, model)
    assert max(len(ids) for x in examples for ids in x.values()) == 16
    assert all("It" in text for text in learnt_texts(objective, examples))


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"messages": said("Is it?")}, {}, "line 1: it has no answer"),
        ({"messages": said("Is it?", " ")}, {}, "line 1: an answer .* is blank"),
        ({"messages": "Hello"}, {}, "is not JSON"),
        ({"messages": [{"role": "bot", "content": "a"}]}, {}, "role must be"),
        ({"prompt": "a", "completion": ""}, {}, "is empty in 'completion'"),
        ({"prompt": "a", "completion": 4}, {}, "must be text or messages"),
        ({"text": "a"}, {}, "has no field 'prompt'"),
        (
            {"messages": said("a", "b")},
            {"template": "{{ messages[0].content }}"},
            "cannot be found",
        ),
        ({"messages": said("a", "b"), "tools": [{"name": "f"}]}, {}, "no variable tools"),
        ({"prompt": "a"}, {"task": "reward", "reward": "rouge"}, "no text to compare"),
        ({"prompt": "a"}, {"task": "reward", "reward": "meteor"}, "FILE.py:FUNCTION"),
        ({"prompt": "a"}, {"task": "reward"}, "Give --reward"),
        ({"prompt": "a"}, {"task": "reward", "reward": len, "max_new_tokens": 999}, "lower it to"),
        ({"prompt": "a"}, {"beta": 0.5}, "beta is only for preference and reward"),
    ],
)
def test_bad_rows_and_settings_are_refused(row, settings, message, tmp_path):
    template = settings.get("template")
    settings = {name: x for name, x in settings.items() if name != "template"}
    with pytest.raises(JaxbartError, match=message):
        prepared(recipe(tmp_path, [row], **settings), template=template)


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_a_model_learns_to_reply_and_to_stop_with_its_own_template_or_a_plain_one(model, tmp_path):
    rows = [{"messages": said("Is it open?", "It is.")}, {"messages": said("When?", "In April.")}]
    asked = recipe(
        tmp_path,
        rows,
        model,
        steps=120,
        learning_rate=0.02,
        metric="accuracy",
        valid=tmp_path / "rows.jsonl",
    )
    trained = jaxbart.load(training.train(asked))
    replies = trained.chat([x["messages"][:1] for x in rows], max_new_tokens=16)
    assert [(x.text.strip(), x.finish_reason) for x in replies] == [
        ("It is.", "eos"),
        ("In April.", "eos"),
    ]
    assert list(read_metrics(tmp_path / "run"))[-1]["valid_exact_match"] == 100


def resumes_exactly(asked, monkeypatch, **code):
    """The lines of a run, which are those of one that is stopped and resumed too."""
    whole = training.train(replace(asked, out=f"{asked.out}-whole"), **code)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", signalling_at(3))
        with pytest.raises(SystemExit):
            training.train(asked, **code)
    resumed = training.train(asked, **code)
    lines = [list(read_metrics(x.parent)) for x in (whole, resumed)]
    assert [x["loss"] for x in lines[0]] == [x["loss"] for x in lines[1]]
    return lines[0]


def test_preferences_train_an_adapter_that_resumes_and_exports_alone(tmp_path, monkeypatch, invoke):
    settings = {"task": "preference", "lora_rank": 2, "steps": 6, "learning_rate": 0.02}
    asked = recipe(tmp_path, PAIRS, "t5", valid=tmp_path / "rows.jsonl", accumulate=2, **settings)
    first, *_, last = resumes_exactly(
        replace(asked, final="average", checkpoint_every=2), monkeypatch
    )
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert (last["valid_accuracy"], last["valid_margin"] > 0) == (1, True)
    assert "valid_chosen_log_prob" in invoke("compare", asked.out, "--plot", tmp_path / "a.png")

    invoke("export", asked.out, tmp_path / "adapter", "--adapter")
    adapter, merged = (jaxbart.load(tmp_path / x).params for x in ("adapter", "run/model"))
    jax.tree.map(partial(assert_allclose, atol=1e-5), adapter, merged)
    assert not same_params(adapter, family("t5").params)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 6


REWARDS = """
def has_letter(texts, rows):
    return [text.count(row["letter"]) for text, row in zip(texts, rows)]

def length(texts, rows):
    return [len(text) for text in texts]
"""


@pytest.mark.parametrize("model", ["gpt2", "bart"])
def test_a_reward_rises_and_the_run_resumes_exactly(model, tmp_path, monkeypatch):
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = [{"prompt": x, "letter": "e"} for x in ("The mill", "A tide", "Flour")]
    settings = {"reward": f"{tmp_path}/rewards.py:has_letter", "max_new_tokens": 6, "steps": 24}
    settings |= {"task": "reward", "learning_rate": 0.02, "valid": tmp_path / "rows.jsonl"}
    asked = recipe(tmp_path, rows, model, batch_tokens=192, metric="reward", **settings)
    first, *_, last = (
        resumes_exactly(asked, monkeypatch)
        if model == "gpt2"
        else read_metrics(training.train(asked).parent)
    )
    assert last["valid_reward"] == -last["valid_loss"] > first["reward"] + 1


def test_four_devices_sample_and_learn_as_one_does(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    reward = f"{tmp_path}/rewards.py:length"
    settings = {"task": "reward", "reward": reward, "beta": 0.1, "lora_rank": 2, "steps": 2}
    settings |= {"max_new_tokens": 4, "num_generations": 4, "learning_rate": 0.02}
    asked = recipe(tmp_path, PAIRS[:1], **settings)
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in settings.items()]
    flags += [f"--model={asked.model}", f"--train={asked.train[0]}", f"--out={tmp_path}/four"]
    flags += ["--batch-tokens=96", "--sharding=tensor", "--tensor-devices=2"]
    run = python("-m", "jaxbart", "train", *flags, env=FOUR_DEVICES)
    assert run.returncode == 0, run.stderr
    one, four = (
        list(read_metrics(x))[-1] for x in (training.train(asked).parent, tmp_path / "four")
    )
    assert one["kl"] > 0
    for name in ("reward", "kl", "grad_norm"):
        assert four[name] == pytest.approx(one[name], rel=0.01)


def test_a_failing_reward_is_named_and_leaves_the_checkpoints_to_resume_from(tmp_path):
    def reward(texts, rows):
        return returned.pop(0)(len(texts))

    def module(config):
        return jaxbart.nn.DecoderOnly(config, rngs=nnx.Rngs(0))

    returned = [np.arange, lambda _: 1 / 0, lambda n: [math.nan] * n, lambda _: 7, np.ones]
    settings = {"task": "reward", "reward": reward, "steps": 2, "checkpoint_every": 1, "beta": 0.1}
    asked = recipe(tmp_path, PAIRS, "gpt2", max_new_tokens=4, **settings)
    for message in ("raised ZeroDivisionError", "is nan; return a finite", "returned 7 for"):
        with pytest.raises(JaxbartError, match=f"Step 2: The reward.* {message}"):
            training.train(asked, module=module)
        assert (tmp_path / "run/checkpoints/1").exists()
    first, last = read_metrics(training.train(asked, module=module).parent)
    assert (first["equal_rewards"], first["kl"], last["equal_rewards"]) == (
        0,
        pytest.approx(0, abs=1e-6),
        1,
    )
    assert last["kl"] > 0


@pytest.mark.parametrize("name", ["rouge", "bleu"])
def test_a_built_in_reward_compares_with_the_rows_best_reference(name, tmp_path):
    rows = [{"prompt": "a", "target": ["The mill opens in April.", "It is shut."]}]
    objective, [example] = prepared(recipe(tmp_path, rows, task="reward", reward=name), "gpt2")
    samples = [[objective.tokenizer.text_ids(x) for x in ("It is shut.", "Wind")]]
    [learnt], found = objective.rollout(
        [jax.tree.map(np.asarray, example, is_leaf=lambda x: isinstance(x, list))], samples
    )
    assert found["reward"] == pytest.approx(0.5)
    assert_allclose(learnt["advantages"][0], [0.707, -0.707], atol=1e-3)


def test_a_users_objective_reads_any_column_and_is_never_run_for_a_folder(tmp_path, invoke):
    file = shutil.copy(ROOT / "examples/weighted.py", tmp_path)
    rows = [{"prompt": "The mill", "completion": " opens.", "weight": 0.5}]
    asked = recipe(tmp_path, rows, task="seq2seq", objective=f"{file}:Weighted", steps=1)
    [line] = read_metrics(training.train(asked).parent)
    [scored] = family("llama").score([("The mill", " opens.")])
    assert line["labels"] > 1  # Examples, several to a row.
    assert_allclose([line["log_prob"], line["loss"]], [scored.score, -scored.score / 2], rtol=1e-4)
    (tmp_path / "weighted.py").unlink()
    invoke("export", asked.out, tmp_path / "exported")
    with pytest.raises(JaxbartError, match="without lora_rank"):
        invoke("export", asked.out, tmp_path / "adapter", "--adapter")


def test_an_objective_may_ask_for_one_example_in_a_row_and_is_told_of_its_mistakes(tmp_path):
    class Alone(training.Objective):
        columns, packs = ("ids",), False

        def examples_of(self, ids):
            yield {"target": ids, "labels": ids[:3]}

    asked = recipe(tmp_path, [{"ids": [5, 6, 7]}], task="seq2seq", objective=Alone, steps=1)
    [line] = read_metrics(training.train(asked).parent)
    assert line["labels"] == 3 * 96 // 8
    with pytest.raises(JaxbartError, match="line 1: it has 3 labels for 4 tokens"):
        prepared(recipe(tmp_path, [{"ids": [5, 6, 7, 8]}], task="seq2seq", objective=Alone))


def test_a_decoders_seq2seq_batch_has_the_loss_of_its_targets():
    model, pairs = family("gpt2"), [([5, 6, 7], [8, 9]), ([4], [3, 3, 3])]
    batch = training.seq2seq_batch(model.config, *zip(*pairs, strict=True), start_token=0)
    loss = jax.jit(training.loss, static_argnums=1)(model.params, model.config, batch)
    assert loss == pytest.approx(-sum(x.score for x in model.score(pairs)) / 5, abs=1e-4)
