"""SeqFuse as it is installed outside the checkout.

These tests build with no nvcc, to save time, and with the build tools that are installed already.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
import runners
from processes import ROOT, run

import seqfuse

NO_FRAMEWORKS = "import sys; sys.modules.update(paddle=None, torch=None, jax=None, keras=None); "
# Unoptimised kernels are slow, so this makes each timed call once.
QUICK_DEMO = """
from examples.demo import __main__ as demo
demo.milliseconds = lambda work: (work(), 1.0)[1]
demo.main()
"""
PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index")
GENERATED_AND_DATA_FILES = (
    "py.typed",
    "_core.pyi",
    "_runtime/specs.py",
    "jax/adapter/hosts/xla/handler.cc",
    "keras/functional",
)


def test_importing_the_package_imports_no_framework():
    code = "import sys, seqfuse; print({'paddle', 'torch', 'jax', 'keras'} & set(sys.modules))"
    assert run("-c", code)[0].strip() == "set()"


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("import seqfuse.incubate.nn", "pip install paddlepaddle"),
        ("import seqfuse; seqfuse.install()", "pip install paddlepaddle"),
        ("import seqfuse.torch", "pip install torch"),
        ("import seqfuse.jax", "pip install jax"),
        ("import seqfuse.keras", "pip install keras"),
    ],
)
def test_a_missing_framework_is_named(statement, advice):
    assert advice in run("-c", NO_FRAMEWORKS + statement, fails=True)[1].splitlines()[-1]


@pytest.mark.parametrize(
    ("host", "statement"),
    [
        ("paddle", "from seqfuse.incubate.nn import functional as F; from paddle import ones"),
        ("torch", "from seqfuse.torch import functional as F; from torch import ones"),
        ("jax", "import seqfuse.jax as F; from jax.numpy import ones"),
        ("keras", "import seqfuse.keras as F; from keras.ops import ones"),
    ],
)
def test_a_host_needs_no_other_framework(host, statement):
    runners.require_host(host)
    needed = {host, "jax"} if host == "keras" else {host}
    code = f"""
import importlib.machinery as machinery
find = machinery.PathFinder.find_spec
absent = {set(runners.MODES) - needed}
machinery.PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
{statement}
print(float(F.fused_rope(ones([1, 1, 1, 2]), style="half")[0].sum()))
"""
    assert run("-c", code, KERAS_BACKEND="jax")[0].strip() == "2.0"


def test_info_works_without_frameworks():
    code = "from seqfuse.__main__ import main; sys.argv[1:] = ['info']; main()"
    output, _ = run("-c", NO_FRAMEWORKS + code)
    assert "pip install paddlepaddle" in output
    assert "fused_rope" in output


@pytest.fixture
def source(tmp_path):
    """A git repository with the checkout's files, less those that git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"]
    folder = tmp_path / "source"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


@pytest.fixture
def without_nvcc(tmp_path):
    """The compiler does not optimise either."""
    compiler, tools = tmp_path / "quick-c++", Path(sysconfig.get_path("scripts"))
    compiler.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    compiler.chmod(0o755)
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "SEQFUSE_WITH_CUDA": "0", "CXX": compiler}


def test_a_missing_compiler_is_named(source, without_nvcc):
    arguments = (*PIP_INSTALL, "--target", source / "site", source)
    output, errors = run(*arguments, fails=True, **{**without_nvcc, "CXX": "no-such-c++"})
    assert "needs g++ 11 or newer. Install it" in output + errors


def test_an_old_cuda_is_refused_before_anything_is_compiled(source, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.0, V12.0.140'\n")
    nvcc.chmod(0o755)
    options = {"cwd": source, "CUDACXX": nvcc, "SEQFUSE_WITH_CUDA": None}
    _, errors = run("setup.py", "build_ext", fails=True, **options)
    assert f"need CUDA 12.4 or newer, but {nvcc} is release 12.0" in errors


@pytest.mark.parametrize("variable", ["CXXFLAGS", "CUDAFLAGS", "NVCC_APPEND_FLAGS"])
def test_objects_are_kept_only_while_the_flags_stay(variable, source, tmp_path):
    idle_cmake = tmp_path / "cmake"
    idle_cmake.write_text("#!/bin/sh\n")
    idle_cmake.chmod(0o755)
    options = {"cwd": source, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    run("setup.py", "build_ext", **options, **{variable: "-O0"})
    (tree,) = source.glob("build/cmake-*")
    (tree / "kernel.o").touch()
    for flags, kept in [("-O0", True), (None, False)]:
        run("setup.py", "build_ext", **options, **{variable: flags})
        assert (tree / "kernel.o").exists() == kept


def test_the_sdist_has_every_source_file(source, tmp_path):
    folders = ["codegen", "hosts", "infermeta", "kernels", "python", "yaml"]
    listing = ["git", "ls-files", "CMakeLists.txt", "pyproject.toml", "setup.py", *folders]
    needed = subprocess.check_output(listing, cwd=source, text=True).splitlines()
    code = "import sys; from setuptools.build_meta import build_sdist; build_sdist(sys.argv[1])"
    run("-c", code, tmp_path, cwd=source)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert "kernels/funcs/core/context.h" in needed
    assert set(needed) - packed == set()


@pytest.mark.parametrize("name", GENERATED_AND_DATA_FILES)
def test_the_imported_package_is_whole(name):
    assert (Path(seqfuse.__file__).parent / name).exists()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("route", ["wheel from sdist", "git"])
def test_an_installed_copy_runs_the_demo(route, source, without_nvcc, tmp_path):
    runners.require_host("paddle")
    package = f"git+{source.as_uri()}"
    if route != "git":
        run("-m", "build", "--no-isolation", "-x", cwd=source, **without_nvcc)
        (package,) = (source / "dist").glob("*.whl")
    site = tmp_path / "site"
    run(*PIP_INSTALL, "--target", site, package, cwd=tmp_path, **without_nvcc)
    shutil.copytree(source / "examples", tmp_path / "examples")
    shutil.rmtree(source)

    # -S leaves out the hook by which an editable install would supply a missing file.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if "-packages" in entry)])
    options = {"cwd": tmp_path, "PYTHONPATH": path, "SEQFUSE_CACHE_DIR": tmp_path / "cache"}
    assert "fused_qkv_rope" in run("-S", "-c", QUICK_DEMO, **options)[0]
    info, _ = run("-S", "-m", "seqfuse", "info", **options)
    assert f"in {site}" in info
    assert "built without nvcc" in info
    assert all((site / "seqfuse" / name).exists() for name in GENERATED_AND_DATA_FILES)
