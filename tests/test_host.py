import os

import pytest

import jaxbart
from jaxbart import host
from tests.support import TINY


def test_a_process_forked_after_loading_is_told_to_spawn(tiny, monkeypatch):
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    for use in (
        lambda: tiny.generate("Tide"),
        lambda: tiny.embed("Tide"),
        lambda: jaxbart.load(TINY),
    ):
        with pytest.raises(jaxbart.JaxbartError, match="spawn"):
            use()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000\n"}, 6),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "5000 100000\n"}, 1),
        ({"cpu.max": "900000 100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has these limits")
def test_the_affinity_mask_and_a_containers_quota_bound_the_cores(
    tmp_path, monkeypatch, files, cores
):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 8, 9, 10})
    assert host.usable_cores.__wrapped__() == cores


@pytest.mark.parametrize(("limit", "memory"), [("max", 900), ("500", 500), ("1000", 900)])
def test_a_containers_limit_bounds_the_memory(tmp_path, monkeypatch, limit, memory):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "physical_memory", lambda: 900)
    assert host.usable_memory.__wrapped__() == memory
