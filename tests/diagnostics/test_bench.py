import gzip
import json
from dataclasses import replace
from functools import partial

import pytest
from flax import nnx

import jaxbart
from jaxbart import JaxbartError
from jaxbart.backends.profile import profile_for
from jaxbart.diagnostics import device, run
from jaxbart.diagnostics.report import Measurement
from jaxbart.diagnostics.run import bench
from jaxbart.diagnostics.subjects import random_runtime
from jaxbart.engine import batch, programs
from jaxbart.tasks.base import passes
from tests.support import TINY, same_params

SMALL = jaxbart.Config.preset(
    "bert-base", vocab_size=50, d_model=24, encoder_layers=1, encoder_ffn_dim=8
)


def small_model():
    return jaxbart.Model(random_runtime(SMALL, "float32"))


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(device, "_BYTES_READ", (2**16, 2**16))
    monkeypatch.setattr(device, "_MATRIX_SIZE", (64, 64))


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in the model's programs: 1.5 s for each input, and 2 s for each step."""
    elapsed, in_flight, collect = [], [], batch.SlotBatch.collect

    def charge(module, name, seconds):
        program = getattr(module, name)

        def charged(*arguments, **settings):
            found, spent = seconds(partial(program, *arguments, **settings), *arguments)
            elapsed.append(spent)
            return found

        charged.prepare = program.prepare
        monkeypatch.setattr(module, name, charged)

    def decode(run, model, state, *_):
        before = int(state.search.length[0])
        found = run()
        in_flight.append(2 * (int(found[0].search.length[0]) - before))
        return found, 0

    def wait_for_round(self):
        elapsed.append(sum(in_flight))
        in_flight.clear()
        return collect(self)

    monkeypatch.setattr(batch.SlotBatch, "collect", wait_for_round)
    charge(programs, "advance", decode)
    charge(
        programs,
        "encode_sources",
        lambda run, model, x: (run(), 1.5 * int(x.examples.max(-1).sum())),
    )
    charge(passes, "_read", lambda run, model, rows: (run(), 1.5 * len(rows.labels)))
    monkeypatch.setattr(device, "now", lambda: sum(elapsed))
    monkeypatch.setattr(device, "bytes_per_second", lambda: 1e6)
    monkeypatch.setattr(device, "flops_per_second", lambda *_: 1e6)


def test_decoding_figures_follow_from_the_times_and_the_tokens_really_generated(tiny, clock):
    [found] = bench(tiny, batch_size=2, num_beams=3, length=10, output_length=6).measurements
    assert found.tokens_per_second == 12 / 15
    assert (found.first_token_seconds, found.step_seconds, found.encoder_seconds) == (5, 2, 3)
    weights = 3 * (6 * 32 * 32 + 2 * 32 * 32) + 300 * 32
    cached = 2 * (10 + 3 * 3) * 3 * 2 * 32
    assert found.bandwidth_share == pytest.approx(4 * (weights + cached) / 2 / 1e6)
    products = 2 * 20 * 2 * (4 * 32 * 32 + 2 * 32 * 48)
    assert 1 < found.arithmetic_share / (products / 3 / 1e6) < 1.25


def test_a_module_is_timed_with_its_replaced_layer(clock):
    calls = []

    class Noted(nnx.Module):
        def __call__(self, x):
            calls.append(x.shape)
            return x

    module = small_model().module
    module.encoder.layers[0].feed_forward = Noted()
    [found] = bench(module, batch_size=2, length=64).measurements
    rows_in_a_lane = 1 if profile_for("cpu").cores > 1 else 2
    assert (found.tokens_per_second, calls) == (128 / 3, [(rows_in_a_lane, 64, 24)])


def test_each_case_is_compared_with_the_same_case_of_the_first_model(monkeypatch):
    def one_pass(runtime, case, rounds):
        speed = case.batch_size * runtime.config.vocab_size
        found = Measurement(case=case, tokens_per_second=speed, step_seconds=1, compile_seconds=0)
        return found, None, None, None

    monkeypatch.setitem(run._WORK, "one pass", one_pass)
    report = bench({"a": SMALL, "b": replace(SMALL, vocab_size=75)}, batch_size=[1, 4])
    found = [(x.case.model, x.case.batch_size, x.relative_speed) for x in report.measurements]
    assert found == [("a", 1, 1), ("a", 4, 1), ("b", 1, 1.5), ("b", 4, 1.5)]


def test_weights_that_are_rounded_already_run_only_in_their_precision():
    with pytest.raises(JaxbartError, match="These weights are in bfloat16"):
        bench(jaxbart.load(TINY, precision="bfloat16"), precision="int8")


def test_training_leaves_the_weights_as_they_were():
    model = small_model()
    before = model.params["embedding"]["weight"].tolist()
    [found] = bench(model, train=True, batch_size=2, length=9).measurements
    assert found.tokens_per_second * found.step_seconds == pytest.approx(18)
    assert model.params["embedding"]["weight"].tolist() == before


def test_random_weights_are_the_same_each_time():
    assert same_params(small_model().params, small_model().params)


def test_the_command_gives_a_table_json_a_plot_and_a_trace(invoke, tmp_path):
    def run(*flags):
        return invoke("bench", TINY, "--batch-size=2", "--num-beams=3", "--rounds=1", *flags)

    table = run("--length=8,10", "--output-length=6", "--plot", tmp_path / "speed.png")
    assert table.splitlines()[-1].startswith("float32 batch 2 beams 3 length 10+6 ")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    found = run("--length=8", "--output-length=6", "--format=json", "--profile", tmp_path / "p")
    assert [x["case"]["length"] for x in json.loads(found)["measurements"]] == [8]
    [trace] = tmp_path.rglob("perfetto_trace.json.gz")
    assert b"encode_sources" in gzip.decompress(trace.read_bytes())
    for flag, message in [
        ("--length=8;9", "--length must be numbers"),
        ("--plot=speed.txt", "a .png, .svg or .pdf file"),
        (f"--plot={tmp_path}/speed.png", "already exists"),
        (f"--profile={tmp_path}", "already exists"),
    ]:
        with pytest.raises(JaxbartError, match=message):
            run(flag)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("bart-large", {"batch_size": [1, 0]}, "batch_size must be a whole number"),
        ("bart-large", {"batch_size": []}, "at least one"),
        ("bart-large", {"length": 2000}, "from 1 to 1,024"),
        ("gpt2", {"length": 1000, "output_length": 100}, "positions"),
        ("bert-base", {"num_beams": 4}, "num_beams must be left out"),
        ("bart-large", {"train": True, "precision": "int8"}, "one of float32, bfloat16"),
        (["gpt2", "bert-base"], {}, "gpt2 generates and bert-base does not"),
        (["gpt2", "gpt2"], {}, "given once"),
        (["gpt2", "t5-small"], {"length": 600}, "from 1 to 512"),
        ("gpt2", {"module": "experts.py"}, "a function of a Config"),
        (None, {"module": print}, "a name, a folder or a Config"),
        (3, {}, "not int"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tiny, model, settings, message):
    with pytest.raises(JaxbartError, match=message):
        bench(model or tiny, **settings)
