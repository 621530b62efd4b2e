"""SeqFuse as it is installed outside the checkout.

These tests build with no nvcc, to save time, and with the build tools that are installed already.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import runners
from processes import ROOT, run

NO_FRAMEWORKS = "import sys; sys.modules.update(paddle=None, torch=None); "
PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index")


def test_importing_the_package_imports_no_framework():
    code = "import sys, seqfuse; print({'paddle', 'torch'} & set(sys.modules))"
    assert run("-c", code)[0].strip() == "set()"


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("import seqfuse.incubate.nn", "pip install paddlepaddle"),
        ("import seqfuse; seqfuse.install()", "pip install paddlepaddle"),
        ("import seqfuse.torch", "pip install torch"),
    ],
)
def test_a_missing_framework_is_named(statement, advice):
    assert advice in run("-c", NO_FRAMEWORKS + statement, fails=True)[1].splitlines()[-1]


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
def without_nvcc():
    tools = Path(sysconfig.get_path("scripts"))
    return {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "SEQFUSE_WITH_CUDA": "0"}


def test_a_missing_compiler_is_named(source, without_nvcc):
    arguments = (*PIP_INSTALL, "--target", source / "site", source)
    output, errors = run(*arguments, CXX="no-such-c++", fails=True, **without_nvcc)
    assert "needs g++ 11 or newer. Install it" in output + errors


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_the_demo(route, source, without_nvcc, tmp_path):
    runners.require_host("paddle")
    package = f"git+{source.as_uri()}"
    if route != "git":
        run("-m", "build", "--no-isolation", "-x", f"--{route}", cwd=source, **without_nvcc)
        (package,) = (source / "dist").iterdir()
    site = tmp_path / "site"
    run(*PIP_INSTALL, "--target", site, package, cwd=tmp_path, **without_nvcc)
    shutil.copytree(source / "examples", tmp_path / "examples")
    shutil.rmtree(source)

    # -S leaves out the hook by which an editable install would supply a missing file.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if "-packages" in entry)])
    options = {"cwd": tmp_path, "PYTHONPATH": path, "SEQFUSE_CACHE_DIR": tmp_path / "cache"}
    assert "fused_qkv_rope" in run("-S", "-m", "examples.demo", **options)[0]
    info, _ = run("-S", "-m", "seqfuse", "info", **options)
    assert f"in {site}" in info
    assert "built without nvcc" in info
    assert all((site / "seqfuse" / name).exists() for name in ("py.typed", "_core.pyi"))
