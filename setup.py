"""Compile the CPU kernels into the wheel, once for each instruction set.

This file is also the build back end, so that a wheel can ask for jaxlib's headers and an editable
install need not. A build that fails only warns: jaxbart then builds the kernels on first use, or
runs without them.
"""

import platform
import runpy
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

# Importing it would import jaxbart, whose dependencies are not there yet.
KERNELS = runpy.run_path(str(Path(__file__).parent / "jaxbart/backends/compiler.py"))


def get_requires_for_build_wheel(config_settings=None) -> list[str]:
    """The oldest jaxlib that pyproject.toml allows, since it rejects handlers of newer ones."""
    return ["jaxlib==0.11.2; python_version < '3.15'"]


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # The sources may change, so they are built on first use.
            return
        jaxlib, compiler = find_spec("jaxlib"), KERNELS["find_compiler"]()
        if not (jaxlib and compiler):
            self.warn("Not building the CPU kernels, which needs jaxlib and a C++20 compiler.")
            return
        headers = Path(jaxlib.submodule_search_locations[0], "include")
        folder = Path(self.build_lib, "jaxbart/backends/built")
        folder.mkdir(exist_ok=True)
        for outdated in folder.glob("*.so"):
            outdated.unlink()

        def build(instructions) -> None:
            try:
                KERNELS["build_library"](compiler, instructions, headers, folder)
            except OSError as error:
                self.warn(f"Not building the CPU kernels for {instructions.name}: {error}")

        with ThreadPoolExecutor() as pool:
            list(pool.map(build, KERNELS["instruction_sets_of"](platform.machine())))


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """The kernels depend on the platform, but do not link to Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(
        distclass=PlatformDistribution,
        cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
    )
