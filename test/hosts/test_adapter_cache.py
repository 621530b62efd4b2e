"""The Paddle adapter's compile and its cache."""

import os
import signal
import time
from pathlib import Path

import pytest
import runners
from processes import finish, run, start

paddle = runners.require_host("paddle")

from seqfuse._adapters import cache  # noqa: E402
from seqfuse._adapters.adapter import Adapter  # noqa: E402
from seqfuse._adapters.frameworks import paddle_adapter  # noqa: E402

BUILD = ("-m", "seqfuse", "build")
USE = (
    "-c",
    "import paddle; from seqfuse.incubate.nn import functional as F; paddle.set_device('cpu'); "
    "print(F.fused_rope(paddle.ones([1, 1, 1, 2]), style='half')[0].numpy().sum())",
)


@pytest.mark.slow
def test_eight_processes_compile_once(tmp_path):
    processes = [start(*USE, SEQFUSE_CACHE_DIR=tmp_path) for _ in range(8)]
    results = [finish(process) for process in processes]
    assert [output.strip() for output, _ in results] == ["2.0"] * 8
    assert sum("compiling the adapter" in errors for _, errors in results) == 1


@pytest.mark.slow
def test_a_killed_compile_leaves_nothing_that_is_used(tmp_path):
    """The compiler has written half a file when it dies, and another process is waiting."""
    compiler, folder = tmp_path / "slow-c++", tmp_path / "cache with spaces"
    compiler.write_text('#!/bin/bash\necho half > "${@: -1}"\nsleep 600\n')
    compiler.chmod(0o755)
    doomed = start(*BUILD, SEQFUSE_CACHE_DIR=folder, CXX=compiler)
    while not list(folder.glob("*/*.so")):
        assert doomed.poll() is None
        time.sleep(0.05)
    waiting = start(*USE, SEQFUSE_CACHE_DIR=folder)
    os.killpg(doomed.pid, signal.SIGKILL)
    finish(doomed, fails=True)
    assert finish(waiting)[0].strip() == "2.0"
    assert sorted(path.suffix for path in folder.iterdir()) == [".lock", ".so"]


def test_a_missing_compiler_is_named(tmp_path):
    _, errors = run(*BUILD, SEQFUSE_CACHE_DIR=tmp_path, CXX="no-such-c++", fails=True)
    assert "cannot find no-such-c++. Install g++" in errors
    assert "Traceback" not in errors


def test_a_failed_compile_is_not_cached(tmp_path):
    _, errors = run(*BUILD, SEQFUSE_CACHE_DIR=tmp_path, CXX="false", fails=True)
    assert "could not compile its adapter" in errors
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]


@pytest.mark.parametrize("fact", ["paddle.__version__", "paddle.version.commit"])
def test_another_paddle_gets_its_own_adapter(fact, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Adapter, "_compile", staticmethod(Path.touch))
    first = paddle_adapter().path()
    with monkeypatch.context() as upgrade:
        upgrade.setattr(fact, "3.9.0")
        assert paddle_adapter().cached() is None
        assert paddle_adapter().path() != first
    assert paddle_adapter().cached() == first


@pytest.fixture
def read_only_home(tmp_path, monkeypatch):
    """Root ignores permissions, so nothing can be made under this home because it is a file."""
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("SEQFUSE_CACHE_DIR", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"seqfuse-{os.getuid()}"


def test_a_read_only_home_falls_back_to_a_private_folder(read_only_home):
    assert cache.find_or_build("x.so", Path.touch) == read_only_home / "x.so"
    assert cache.find("x.so") == read_only_home / "x.so"


def test_a_folder_that_others_can_write_to_is_not_trusted(read_only_home):
    read_only_home.mkdir()
    read_only_home.chmod(0o777)
    (read_only_home / "x.so").touch()
    with pytest.raises(RuntimeError, match="Set SEQFUSE_CACHE_DIR to a writable folder"):
        cache.find_or_build("x.so", Path.touch)
