"""The folder itself. What is kept in it is tested in engine/test_compiling.py."""

import errno
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import hypothesis.strategies as st
import pytest
from hypothesis import HealthCheck, given, settings

from jaxbart import JaxbartError, cache

CONTENT = bytes(range(256))


@pytest.fixture
def programs(own_cache):
    return cache.folder_for("programs")


def test_it_is_private(programs):
    cache.keep(programs / "entry", CONTENT)
    for path in (programs.parent, programs, programs / "entry"):
        assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("opened", [".", ".."])
def test_a_folder_that_others_can_write_to_is_not_used(programs, opened, caplog):
    (programs / opened).chmod(0o777)
    assert cache.folder_for("programs") is cache.folder_for("programs") is None
    assert caplog.text.count("other users can write to") == 1


@pytest.mark.parametrize(
    ("name", "other"),
    [("jaxbart.cache.cpu_features", lambda: {"novel"}), ("jaxlib.version.__version__", "9.9")],
)
def test_another_processor_or_jaxlib_has_another_folder(programs, monkeypatch, name, other):
    monkeypatch.setattr(name, other)
    assert cache.folder_for("programs").parent != programs.parent


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(CONTENT)), st.integers(0, 4), st.binary(max_size=4))
def test_an_entry_with_any_damage_is_missing(programs, start, removed, added):
    cache.keep(entry := programs / "entry", CONTENT)
    whole = entry.read_bytes()
    entry.write_bytes(damaged := whole[:start] + added + whole[start + removed :])
    assert cache.fetch(entry) == (CONTENT if damaged == whole else None)


def test_an_entry_under_another_name_is_missing(programs):
    cache.keep(programs / "one", CONTENT)
    assert cache.fetch((programs / "one").rename(programs / "other")) is None


def test_a_reader_never_sees_half_of_what_others_are_writing(programs):
    contents = [bytes([number]) * 100_000 for number in range(4)]
    cache.keep(entry := programs / "entry", contents[0])
    with ThreadPoolExecutor(4) as pool:
        writing = [pool.submit(cache.keep, entry, content) for content in contents * 20]
        while not all(each.done() for each in writing):
            assert cache.fetch(entry) in contents
    assert not any(each.exception() for each in writing)
    assert os.listdir(programs) == ["entry"]


def test_a_full_disk_leaves_the_old_entry_and_nothing_else(programs, monkeypatch):
    def on_a_full_disk(**arguments):
        def writelines(parts):
            file.write(parts[0])
            raise OSError(errno.ENOSPC, "No space left on device")

        file = tempfile.NamedTemporaryFile(**arguments)  # noqa: SIM115
        file.writelines = writelines
        return file

    cache.keep(entry := programs / "entry", CONTENT)
    monkeypatch.setattr(cache, "NamedTemporaryFile", on_a_full_disk)
    cache.keep(entry, b"new")
    assert cache.fetch(entry) == CONTENT
    assert os.listdir(programs) == ["entry"]


def test_the_entries_used_longest_ago_make_room_and_kernels_stay(programs, monkeypatch):
    monkeypatch.setenv("JAXBART_CACHE_MB", "1")
    (kernels := programs.parent / "kernels.so").write_bytes(bytes(10**6))
    for age, name in enumerate(["new", "old", "oldest but read"]):
        cache.keep(programs / name, bytes(300_000))
        os.utime(programs / name, (1000 - age, 1000 - age))
    assert cache.fetch(programs / "oldest but read")
    cache.keep(cache.folder_for("weights") / "weights", bytes(300_000))
    cache.keep(programs / "too large", bytes(600_000))
    assert sorted(os.listdir(programs)) == ["new", "oldest but read"]
    assert kernels.exists()


@pytest.mark.parametrize("bound", ["-1", "2GB", "0.5", "off"])
def test_a_bound_that_is_no_number_of_megabytes_is_refused(monkeypatch, bound):
    monkeypatch.setenv("JAXBART_CACHE_MB", bound)
    with pytest.raises(JaxbartError, match=r"JAXBART_CACHE_MB.*0 for no cache"):
        cache.folder_for("programs")
