"""The division of a CPU among batches, for any number of cores."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbart
from jaxbart.backends import profile
from jaxbart.backends.cpu import has_kernels
from jaxbart.engine import lanes, shapes
from jaxbart.engine.batch import SlotBatch
from jaxbart.engine.lanes import Lane, lanes_at_least, lanes_at_most
from jaxbart.engine.requests import Request
from jaxbart.engine.shapes import divide
from jaxbart.tasks.base import passes
from tests.support import TINY

pytestmark = pytest.mark.skipif(not has_kernels(), reason="only the kernels share out the cores")
RANDOM = np.random.default_rng(0)
SOURCES = [RANDOM.integers(4, 300, length).tolist() for length in RANDOM.integers(3, 60, 90)]
CORES = st.integers(1, 256)


def with_cores(model, cores):
    [replica] = model._runtime.replicas()
    changed = replace(replica)
    vars(changed)["profile"] = replace(replica.profile, cores=cores)
    return changed


def division(model, cores, wanted, beams=1, **settings):
    request = Request([5], model.options(max_new_tokens=9, num_beams=beams), **settings)
    count, shape = divide(with_cores(model, cores), [request], wanted, ())
    return count, shape.slots


@pytest.fixture
def load_on(monkeypatch):
    """A model that takes this machine for one with that many cores."""

    def load(cores):
        with monkeypatch.context() as patch:
            patch.setattr(profile, "usable_cores", lambda: cores)
            model = jaxbart.load(TINY)
            assert model._runtime.replicas()[0].profile.cores == cores
        return model

    return load


@given(st.integers(1, 300), CORES)
def test_no_further_lane_would_fit_beside_those_chosen(count, cores):
    fewer, more = lanes_at_most(count, cores), lanes_at_least(count, cores)
    assert 1 <= fewer <= min(count, cores) <= more <= cores
    assert fewer > min(count, cores) / 2 > more / 4 - 1
    assert all(cores % x < cores // x for x in (fewer, more))


def test_the_default_batch_is_larger_for_few_beams_and_grows_with_the_cores(tiny):
    found = {
        cores: [division(tiny, cores, 10**5, beams) for beams in (1, 4, 64)] for cores in (1, 2, 64)
    }
    assert found == {
        1: [(1, 64), (1, 32), (1, 8)],
        2: [(2, 32), (2, 32), (1, 8)],
        64: [(64, 32), (64, 32), (32, 8)],
    }


def test_few_requests_share_few_lanes_which_then_have_several_cores_each(tiny):
    found = [division(tiny, 64, wanted) for wanted in (1, 32, 33, 200)]
    assert found == [(1, 1), (1, 32), (2, 32), (7, 32)]
    assert [division(tiny, 2, wanted, beams=4) for wanted in (16, 17)] == [(1, 16), (2, 16)]


@settings(max_examples=200)
@given(CORES, st.integers(1, 5000), st.sampled_from([1, 3, 4, 12]), st.none() | st.integers(1, 999))
def test_a_servers_shape_is_the_same_under_any_load_and_within_batch_size(
    tiny, cores, wanted, beams, batch_size
):
    served = {"beams": beams, "batch_size": batch_size, "fixed_shape": True}
    count, slots = division(tiny, cores, wanted, **served)
    assert division(tiny, cores, 1, **served) == (1, slots)
    assert count <= min(cores, wanted)
    assert count * slots <= (batch_size or 64 * cores)
    assert count * slots >= min(wanted, 0.8 * (batch_size or 8))


def test_more_cores_take_no_more_than_a_share_of_the_memory(tiny, monkeypatch):
    monkeypatch.setattr(shapes, "usable_memory", lambda: 1)
    assert division(tiny, 64, 10**5) == division(tiny, 2, 10**5)


@pytest.mark.parametrize(("cores", "batch_size", "lanes_used"), [(6, None, 3), (64, 64, 2)])
def test_lanes_decode_side_by_side_and_change_no_result(
    load_on, monkeypatch, cores, batch_size, lanes_used
):
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 8}
    expected = load_on(1).generate(SOURCES, batch_size=32, **options)
    model, launch, at_once = load_on(cores), SlotBatch.launch, []

    def note(batch):
        launch(batch)
        running = [x for x in model._runtime.engine._batches if x.is_running]
        at_once.append((len({x.lane for x in running}), sum(len(x.tickets) for x in running)))

    monkeypatch.setattr(SlotBatch, "launch", note)
    assert model.generate(SOURCES, batch_size=batch_size, **options) == expected
    assert max(at_once) == (lanes_used, batch_size or len(SOURCES))


def test_lanes_embed_side_by_side_and_change_no_result(load_on, monkeypatch):
    expected, used, watch = load_on(1).embed(SOURCES, batch_size=8), set(), Lane.watch
    monkeypatch.setattr(Lane, "watch", lambda x, rows: (used.add(x.number), watch(x, rows))[1])
    np.testing.assert_array_equal(load_on(4).embed(SOURCES), expected)
    assert used == {0, 1, 2, 3}


def test_long_rows_get_several_cores_each(tiny):
    def count(rows, length):
        batches = [passes._Layout([], rows, {"source": length})] * 100
        return passes._lane_count(with_cores(tiny, 64), batches)

    assert [count(8, 64), count(1, 1024), count(1, 8192), count(1, 10**5)] == [64, 32, 4, 1]


def test_a_lane_has_its_share_of_the_threads_until_it_finishes_or_fails(tiny, monkeypatch):
    limits, replica = [], with_cores(tiny, 6)
    monkeypatch.setattr(lanes, "limit_threads", limits.append)
    monkeypatch.setattr(lanes, "_unfinished", type(lanes._unfinished)())
    ends = [threading.Event() for _ in range(4)]

    def results(end):
        return SimpleNamespace(block_until_ready=lambda: end.wait(60) / (end is not ends[1]))

    watched = [
        Lane(replica, x).watch(results(end)) for x, end in zip((0, 1, 2, 2), ends, strict=True)
    ]
    for end, future in zip(ends, watched, strict=True):
        end.set()
        assert bool(future.exception()) == (end is ends[1])
    assert limits == [6, 3, 2, 2, 3, 6, 6, 6]
