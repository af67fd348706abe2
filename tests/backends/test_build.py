import logging
import sys

import jax
import pytest

from jaxbart.backends import build

# Stands in for a compiler, which takes seconds: it writes its arguments to the output file.
COMPILER = "import sys; open(sys.argv[-1], 'w').write(' '.join(sys.argv[:-2]))"


@pytest.fixture
def builds(tmp_path, monkeypatch, caplog):
    """The log's messages, of which each build gives one."""
    (tmp_path / "compiler.py").write_text(COMPILER)
    monkeypatch.setenv("CXX", f"{sys.executable} {tmp_path / 'compiler.py'}")
    monkeypatch.setenv("JAXBART_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "jaxbart")
    return lambda: [message for message in caplog.messages if "Building" in message]


@pytest.mark.parametrize("kept", [0, 20], ids=["empty", "truncated"])
def test_a_damaged_library_is_rebuilt_and_a_whole_one_is_not(builds, kept):
    library = build._library(8)
    whole = library.read_bytes()
    assert (build._library(8), len(builds())) == (library, 1)
    library.write_bytes(whole[:kept])
    assert (build._library(8).read_bytes(), len(builds())) == (whole, 2)


def test_other_ffi_headers_get_a_library_of_their_own(builds, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    for version in ("1", "2"):
        (tmp_path / "c_api.h").write_text(f"#define XLA_FFI_API_MINOR {version}")
        build._library(8)
    assert len(builds()) == 2
