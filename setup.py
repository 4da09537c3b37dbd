"""Build steps that pyproject.toml cannot declare: the native library, and package discovery under a root package.

GRT_ENGINE_TARGET names a key of `TARGETS` in building/engine.py, to build another platform's wheel.
"""

import os
import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Command, Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
ENGINE = runpy.run_path(str(ROOT / "building" / "engine.py"))  # the package cannot be imported before it is built
TARGET = os.getenv("GRT_ENGINE_TARGET") or None


class BuildEngine(Command):
    """Compiles the library into the wheel or, for an editable install, into the checkout."""

    editable_mode = False
    library: Path | None = None

    def initialize_options(self) -> None:
        self.build_lib = ""

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def run(self) -> None:
        package = ROOT if self.editable_mode else Path(self.build_lib, "grt").absolute()
        try:
            self.library = ENGINE["build"](package / "engine", TARGET)
        except OSError as error:
            if TARGET:  # a wheel for release must have it
                raise
            print(f"warning: the engine was not built, so grt will need its `torch` extra: {error}", file=sys.stderr)


class Build(build):
    sub_commands = [*build.sub_commands, ("build_engine", None)]  # noqa: RUF012


class BuildPython(build_py):
    def run(self) -> None:
        # Remove stale files of an earlier build, such as a deleted module, which setuptools would package.
        shutil.rmtree(Path(self.build_lib, "grt"), ignore_errors=True)
        super().run()

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        return [
            module for module in super().find_package_modules(package, package_dir) if module[:2] != ("grt", "setup")
        ]


class Wheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """Return a Python-independent tag: the library is loaded with ctypes, so each platform needs one wheel."""
        if self.get_finalized_command("build_engine").library is None:
            return "py3", "none", super().get_tag()[2]
        return "py3", "none", ENGINE["TARGETS"][TARGET or ENGINE["get_host_target"]()]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    packages=["grt", *(f"grt.{name}" for name in find_packages(str(ROOT)))],
    distclass=NativeDistribution,
    cmdclass={"build": Build, "build_engine": BuildEngine, "build_py": BuildPython, "bdist_wheel": Wheel},
)
