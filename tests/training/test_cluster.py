"""What JAX is asked for under each launcher. test_loop.py runs two real processes."""

import errno
import socket
from pathlib import Path

import jax
import pytest

from jaxbart import JaxbartError
from jaxbart.training import Recipe, cluster, train
from tests.support import python
from tests.training.runs import recipe

LEAST = {"preset": "transformer-tiny", "train": "rows.jsonl", "out": "run"}
GIVEN = {"coordinator": "localhost:7000", "processes": 2, "process_id": 1}
STEP = {"SLURM_STEP_NODELIST": "host[0-1]", "SLURM_STEP_NUM_NODES": "2"}
JOINED = """
import os, signal, sys, time, types
import jax
from jaxbart.training.cluster import join_processes
jax.distributed.initialize(sys.argv[1], 1, 0, coordinator_bind_address=sys.argv[1])
join_processes(types.SimpleNamespace(coordinator=None))
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(20)
"""


@pytest.mark.parametrize(
    ("settings", "environment", "expected"),
    [
        ({}, {}, None),
        ({}, {"SLURM_NTASKS": "8"}, None),  # A batch script that does not call srun.
        (GIVEN, {}, ("localhost:7000", 2, 1, [], "localhost:7000")),
        (GIVEN, STEP | {"SLURM_NTASKS": "8"}, ("localhost:7000", 2, 1, None, "localhost:7000")),
        ({}, STEP | {"SLURM_NTASKS": "8"}, (None, None, None, None, None)),
        ({}, STEP | {"SLURM_NTASKS": "2"}, (None, None, None, [], None)),
        ({}, {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, (None,) * 5),
        ({}, {"HAS_TPU": "1"}, (None, None, None, [], None)),
    ],
)
def test_jax_finds_what_is_left_out_and_listens_only_where_it_is_told(
    monkeypatch, settings, environment, expected
):
    calls = []
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cluster, "find_spec", lambda _: "HAS_TPU" in environment)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *x, **y: calls.append((*x, *y.values()))
    )
    cluster.join_processes(Recipe(**LEAST, **settings))
    assert calls == ([expected] if expected else [])


def test_sigterm_ends_a_process_that_has_joined():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert python("-c", JOINED, address).returncode == -15


def test_a_file_system_that_cannot_rename_a_folder_is_named_at_the_start(tmp_path, monkeypatch):
    def as_a_bucket(path, target, rename=Path.replace):
        if path.is_dir():
            raise OSError(errno.ENOSYS, "Function not implemented")
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", as_a_bucket)
    with pytest.raises(JaxbartError, match=r"cannot rename a folder.*mounted bucket"):
        train(recipe(tmp_path))
    assert not (tmp_path / "run").exists()
