"""Several CPU processes on loopback, or devices in JAX, give the results of one."""

import socket

import numpy as np
import pytest
import runners
from op_test import assert_close
from processes import ROOT, run
from sequence_group_cases import make_splits
from sequence_ranks import check_records

pytestmark = pytest.mark.slow
each_host = pytest.mark.parametrize("host", ["paddle", "torch"])
ON_THE_CPU = {
    "paddle": {"PADDLE_DISTRI_BACKEND": "gloo"},
    "torch": {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
}


def launch(host, folder, *script, ranks=2):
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
        "-m", *launcher[host], "--nproc_per_node", ranks, *script, timeout=150, **ON_THE_CPU[host]
    )[0]


@each_host
def test_ops_on_tensors_split_by_batch_by_heads_or_by_sequence(host, tmp_path):
    if runners.require_host(host).__version__.startswith("2.6.") and host == "paddle":
        pytest.skip("Paddle 2.6 cannot turn a distributed tensor into a local one")
    script = ROOT / "test/hosts/sharded_ranks.py"
    assert "all agree" in launch(host, tmp_path, script, host, tmp_path)
    check_records(host, 2, tmp_path)


@each_host
@pytest.mark.thorough
def test_a_sequence_group_of_four_processes(host, tmp_path):
    launch(host, tmp_path, ROOT / "test/hosts/sequence_ranks.py", host, tmp_path, ranks=4)
    check_records(host, 4, tmp_path)


@pytest.mark.parametrize("masked", [pytest.param(False, marks=pytest.mark.thorough), True])
@pytest.mark.parametrize("name", make_splits([0, 1, 2], False))
def test_a_sequence_group_of_four_devices_in_jax(name, masked):
    jax, runner = runners.require_host("jax"), runners.make("jax", "eager", "cpu")
    split = make_splits([0, 2, 4, 6, 8], masked)[name]
    mesh = jax.make_mesh([4], ["time"], (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    def spec_of(name):
        axis = split.axis_of(name)
        return jax.P() if axis is None else jax.P(*[None] * axis, "time")

    def on_device(tensors):
        return [x[None] for x in split.call(runner.F, "time", **tensors)]

    inputs = split.case.inputs
    specs = {name: spec_of(name) for name in inputs}
    ranks = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(specs,), out_specs=jax.P("time")))
    outputs, pull_back = jax.vjp(lambda x: ranks(inputs | x), {n: inputs[n] for n in split.wrt})
    outputs = list(zip(*map(np.asarray, outputs), strict=True))
    seeds = [split.seeds(rank, own) for rank, own in enumerate(outputs)]
    (grads,) = pull_back([np.stack(each) for each in zip(*seeds, strict=True)])

    def share_of(name, steps):
        """JAX has summed a replicated input's gradient already."""
        return split.cut(name, np.asarray(grads[name]), steps) / (1 if split.axis_of(name) else 4)

    shares = [{name: share_of(name, steps) for name in grads} for steps in split.stretches]
    split.check(runner, list(zip(outputs, shares, strict=True)))
    with pytest.raises(ValueError, match="sequence_group must name an axis of a shard_map"):
        split.call(runner.F, "time", **inputs)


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
