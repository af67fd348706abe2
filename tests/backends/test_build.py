import ctypes.util
import logging
import platform
import subprocess
import sys

import jax
import pytest

from jaxbart.backends import build, compiler

# Stands in for a compiler, which takes seconds: it writes its arguments to the output file.
COMPILER = "import sys; open(sys.argv[-1], 'w').write(' '.join(sys.argv[:-2]))"
INSTRUCTIONS = compiler.INSTRUCTION_SETS[-1]


@pytest.fixture
def builds(tmp_path, monkeypatch, caplog):
    """Counts the builds that have been announced."""
    (tmp_path / "compiler.py").write_text(COMPILER)
    monkeypatch.setenv("CXX", f"{sys.executable} {tmp_path / 'compiler.py'}")
    monkeypatch.setenv("JAXBART_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_INSTALLED", tmp_path)
    caplog.set_level(logging.INFO, "jaxbart")
    return lambda: sum("Building" in message for message in caplog.messages)


@pytest.fixture
def use_headers(tmp_path, monkeypatch):
    def use(minor, text=""):
        header = tmp_path / "include/xla/ffi/api/c_api.h"
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(f"#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR {minor}\n{text}")
        monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path / "include"))
        return tmp_path / "include"

    return use


@pytest.mark.parametrize("kept", [0, 20], ids=["empty", "truncated"])
def test_a_damaged_library_is_rebuilt_and_a_whole_one_is_not(builds, kept):
    library = build._library(INSTRUCTIONS)
    whole = library.read_bytes()
    assert (build._library(INSTRUCTIONS), builds()) == (library, 1)
    library.write_bytes(whole[:kept])
    assert (build._library(INSTRUCTIONS).read_bytes(), builds()) == (whole, 2)


def test_older_ffi_headers_get_a_library_of_their_own(builds, use_headers):
    for minor in (5, 4):
        use_headers(minor)
        build._library(INSTRUCTIONS)
    assert builds() == 2


@pytest.mark.parametrize(("minor", "used"), [(8, False), (9, True), (10, True)])
def test_an_installed_library_serves_any_jaxlib_that_is_no_older(
    builds, use_headers, tmp_path, minor, used
):
    command = compiler.find_compiler()
    installed = compiler.build_library(command, INSTRUCTIONS, use_headers(9), tmp_path)
    use_headers(minor, "other text")
    assert (build._library(INSTRUCTIONS) == installed, builds()) == (used, not used)


@pytest.mark.parametrize(
    ("system", "machine", "features", "names"),
    [
        ("linux", "x86_64", "avx2 fma f16c", ["avx2"]),
        ("linux", "x86_64", "avx2 fma f16c avx_vnni", ["avx_vnni", "avx2"]),
        ("linux", "x86_64", "sse4_2 avx", []),
        ("linux", "aarch64", "asimd asimddp", ["neon"]),
        ("linux", "aarch64", "asimd", []),
        ("darwin", "arm64", "", ["neon"]),
    ],
)
def test_a_processor_gets_only_builds_that_it_can_run(
    monkeypatch, system, machine, features, names
):
    monkeypatch.setattr(build.sys, "platform", system)
    monkeypatch.setattr(build.platform, "machine", lambda: machine)
    monkeypatch.setattr(build, "cpu_features", lambda: set(features.split()))
    assert [each.name for each in build.supported_instruction_sets()] == names


def test_a_library_that_lacks_a_symbol_is_done_without(monkeypatch):
    monkeypatch.setattr(build, "_library", lambda _: ctypes.util.find_library("m"))
    with pytest.warns(UserWarning, match="Running without AMX.*jaxbart_linear"):
        assert build.load_kernels.__wrapped__(compiler.INSTRUCTION_SETS[0]) is None


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is Intel's")
@pytest.mark.parametrize("name", ["__AMX_TILE__", "__AMXTILE__"], ids=["gcc", "clang 14"])
def test_tiles_are_used_under_either_compilers_name_for_them(name):
    flags = [*compiler.INSTRUCTION_SETS[1].flags, "-std=c++20", f"-D{name}", "-E", "-dM", "-xc++"]
    command = [*compiler.find_compiler(), *flags, compiler.SOURCES / "tiles.h"]
    assert "JAXBART_HAS_TILES" in subprocess.check_output(command, text=True)
