"""Maps python/ to the package `seqfuse`, and has CMake build its compiled and generated parts."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
FLAG_VARIABLES = ("CXXFLAGS", "CUDAFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def find_nvcc() -> str | None:
    """The CUDA compiler, or None for a build with CPU kernels only."""
    wanted = os.environ.get("SEQFUSE_WITH_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"error: SEQFUSE_WITH_CUDA must be 0 or 1, but is '{wanted}'")
    if wanted == "0":
        return None
    if named := os.environ.get("CUDACXX"):
        return shutil.which(named) or sys.exit(f"error: CUDACXX names no program: {named}")
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc")
    if not nvcc and wanted == "1":
        sys.exit("error: SEQFUSE_WITH_CUDA=1 needs nvcc: put it on PATH, or set CUDA_HOME")
    return nvcc


def check_version(nvcc: str) -> None:
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", printed)
    if release and (int(release[1]), int(release[2])) < (12, 4):
        sys.exit(
            f"error: the GPU kernels need CUDA 12.4 or newer, but {nvcc} is {release[0]}. Name a "
            "newer nvcc in CUDACXX, or set SEQFUSE_WITH_CUDA=0 to build for the CPU only"
        )


def cute_headers(tree: Path) -> Path:
    """A copy, so that the objects in the tree outlive the environment that built them."""
    cutlass = importlib.metadata.distribution("nvidia-cutlass")
    copy = tree / f"cutlass-{cutlass.version}"
    if not copy.exists():
        shutil.copytree(str(cutlass.locate_file("cutlass_library/source/include")), copy)
    return copy


def cmake_options() -> dict[str, str]:
    import pybind11

    compiler = shutil.which(os.environ.get("CXX") or "g++")
    if not compiler:
        sys.exit(
            "error: building SeqFuse needs g++ 11 or newer. Install it (`apt install g++` or "
            "`dnf install gcc-c++`), or name another C++ compiler in CXX"
        )
    architectures = os.environ.get("SEQFUSE_CUDA_ARCHITECTURES") or "80;90a-real"
    if nvcc := find_nvcc():
        check_version(nvcc)
    print(f"SeqFuse: GPU kernels by {nvcc}" if nvcc else "SeqFuse: CPU kernels only")
    return {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_INSTALL_MESSAGE": "NEVER",
        "CMAKE_MAKE_PROGRAM": shutil.which("ninja") or "ninja",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "SEQFUSE_WITH_CUDA": "ON" if nvcc else "OFF",
        "SEQFUSE_CUDA_ARCHITECTURES": ";".join(re.findall(r"[^\s,;]+", architectures)),
        **({"CMAKE_CUDA_COMPILER": nvcc} if nvcc else {}),
    }


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = ROOT / "python" if self.inplace else Path(self.build_lib).resolve() / "seqfuse"
        tree = ROOT / "build" / f"cmake-{sys.implementation.cache_tag}"
        options = cmake_options()
        # When the compiler changes, CMake drops its cache and the other options with it.
        compilers = [value for key, value in options.items() if key.endswith("_COMPILER")]
        # It would not notice a change to these variables, and keep the objects built before.
        toolchain = " ".join([*compilers, *(os.environ.get(name, "") for name in FLAG_VARIABLES)])
        stamp = tree / "toolchain.txt"
        if not stamp.exists() or stamp.read_text() != f"{ROOT} {toolchain}":
            shutil.rmtree(tree, ignore_errors=True)
            tree.mkdir(parents=True)
            stamp.write_text(f"{ROOT} {toolchain}")
        if "CMAKE_CUDA_COMPILER" in options:
            options["SEQFUSE_CUTE_INCLUDE"] = str(cute_headers(tree))
        definitions = [f"-D{key}={value}" for key, value in options.items()]
        for arguments in (
            ["-S", str(ROOT), "-B", str(tree), "-G", "Ninja", "--log-level=WARNING", *definitions],
            ["--build", str(tree)],
            ["--install", str(tree), "--prefix", str(package), "--strip"],
        ):
            if subprocess.run(["cmake", *arguments], check=False).returncode:
                sys.exit("error: SeqFuse's build failed; the cause is printed above")


setup(
    package_dir={"seqfuse": "python"},
    packages=[
        "seqfuse",
        *(f"seqfuse.{name}" for name in find_packages("python", exclude=["*.functional"])),
    ],
    package_data={"seqfuse": ["py.typed", "*.pyi"]},
    include_package_data=False,
    ext_modules=[Extension("seqfuse._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
