"""Two CPU processes on loopback give the results of one."""

import socket

import numpy as np
import pytest
import runners
from op_test import assert_close
from processes import ROOT, run

pytestmark = pytest.mark.slow
each_host = pytest.mark.parametrize("host", ["paddle", "torch"])
ON_THE_CPU = {
    "paddle": {"PADDLE_DISTRI_BACKEND": "gloo"},
    "torch": {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
}


def launch(host, folder, *script):
    """What the first rank printed."""
    if (
        runners.require_host(host).__name__ == "paddle"
        and runners.require_host(host).is_compiled_with_cuda()
    ):
        pytest.skip("a GPU build of Paddle launches its ranks on GPUs")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = {
        "paddle": [
            "paddle.distributed.launch",
            "--master",
            f"127.0.0.1:{port}",
            "--host",
            "127.0.0.1",
            "--log_dir",
            folder,
        ],
        "torch": ["torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port],
    }
    return run(
        "-m", *launcher[host], "--nproc_per_node", 2, *script, timeout=150, **ON_THE_CPU[host]
    )[0]


@each_host
def test_ops_on_tensors_split_by_batch_or_by_heads(host, tmp_path):
    if runners.require_host(host).__version__.startswith("2.6.") and host == "paddle":
        pytest.skip("Paddle 2.6 cannot turn a distributed tensor into a local one")
    assert "all agree" in launch(host, tmp_path, ROOT / "test/hosts/sharded_ranks.py", host)


@each_host
def test_the_example_splits_the_batch_and_the_sequence(host, tmp_path):
    runners.require_host(host)
    script = [ROOT / "examples" / "distributed" / f"with_{host}.py", "--steps", 2, "--record"]
    run(*script, tmp_path / "alone.npz", **ON_THE_CPU[host])
    expected = np.load(tmp_path / "alone.npz")
    for split in ("batch", "sequence"):
        launch(host, tmp_path, *script, tmp_path / f"{split}.npz", "--split", split)
        actual = np.load(tmp_path / f"{split}.npz")
        for name in expected:
            assert_close(actual[name], expected[name], 1e-4, f"{split}: {name}")
