"""`sharded_ranks.py HOST FOLDER`: one of two processes that run sharding_cases.py on a mesh.

They do the work of sequence_ranks.py too, which spares two more their start.
"""

import contextlib
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.with_name("legacy_test")))

import numpy as np
import pytest
import sequence_ranks
import sharding_cases
from op_test import assert_close

import seqfuse


class Torch:
    def __init__(self):
        import torch
        from torch.distributed import tensor as dist
        from torch.distributed.tensor.debug import CommDebugMode

        from seqfuse.torch import functional

        torch.distributed.init_process_group("gloo")
        self.torch, self.dist, self.F, self.counter = torch, dist, functional, CommDebugMode
        self.mesh = dist.init_device_mesh("cpu", (2,))
        self.world = torch.distributed.group.WORLD

    def close(self):
        self.torch.distributed.destroy_process_group()

    def plain(self, array, needs_grad=False):
        return self.torch.tensor(array, requires_grad=needs_grad)

    def placed(self, array, axis, needs_grad=False):
        placement = self.dist.Replicate() if axis is None else self.dist.Shard(axis)
        return self.dist.distribute_tensor(self.plain(array, needs_grad), self.mesh, [placement])

    def whole(self, x):
        return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().numpy()

    @contextlib.contextmanager
    def no_communication(self):
        with self.counter() as counted:
            yield
        assert counted.get_total_counts() == 0


class Paddle:
    def __init__(self):
        import paddle

        from seqfuse.incubate.nn import functional

        paddle.set_device("cpu")
        self.world = paddle.distributed.init_parallel_env()
        self.paddle, self.dist, self.F = paddle, paddle.distributed, functional
        self.mesh = self.dist.ProcessMesh([0, 1], dim_names=["x"])

    def close(self):
        self.dist.barrier()

    def plain(self, array, needs_grad=False):
        return self.paddle.to_tensor(array, stop_gradient=not needs_grad)

    def placed(self, array, axis, needs_grad=False):
        placement = self.dist.Replicate() if axis is None else self.dist.Shard(axis)
        return self.dist.shard_tensor(self.plain(array, needs_grad), self.mesh, [placement])

    def whole(self, x):
        return (self.dist.unshard_dtensor(x) if x.is_dist() else x).numpy()

    no_communication = contextlib.nullcontext  # the outputs' placements show it


def results(host, case, tensors, expect_local=False):
    with host.no_communication() if expect_local else contextlib.nullcontext():
        outputs = [y for y in case.call(host.F, **tensors) if y is not None]
    if expect_local:
        assert all(y.placements[0].is_shard() for y in outputs)
    sum((y * y).sum() for y in outputs).backward()
    return [host.whole(x) for x in (*outputs, *(tensors[key].grad for key in case.differentiable))]


def check(host, name, axes, expect_local=True):
    """Index tensors that are not sharded stay plain ones."""
    case = sharding_cases.CASES[name]
    plain = {key: host.plain(x, key in case.differentiable) for key, x in case.inputs.items()}
    placed = {
        key: host.placed(x, axes.get(key), key in case.differentiable)
        for key, x in case.inputs.items()
        if key in axes or key in case.differentiable
    }
    pairs = zip(
        results(host, case, plain | placed, expect_local), results(host, case, plain), strict=True
    )
    for index, (actual, expected) in enumerate(pairs):
        assert_close(actual, expected, 1e-9, f"{name}, {axes}: result {index}")


def check_pool(host):
    inputs = sharding_cases.CASES["delta_rule_step"].inputs
    indices = {"state_indices": host.plain(np.array([1, -1]))}
    step = host.F.generalized_delta_rule_step
    expected = step(**{key: host.plain(x) for key, x in inputs.items()}, **indices)
    tensors = {key: host.placed(x, 1) for key, x in inputs.items()}
    y, _ = step(**tensors, **indices)
    for actual, wanted in zip((y, tensors["state"]), expected, strict=True):
        assert_close(host.whole(actual), host.whole(wanted), 1e-9)
    with pytest.raises(ValueError, match="state is updated in place, so its placements must be"):
        step(**{**tensors, "state": host.placed(inputs["state"], None)}, **indices)


def main():
    host = {"torch": Torch, "paddle": Paddle}[sys.argv[1]]()
    for name, case in sharding_cases.CASES.items():
        for axes in filter(None, (case.batch, case.heads)):
            check(host, name, axes)
    check(host, "mamba3_groups", {"v": 1}, expect_local=False)  # the tokens are gathered
    check(host, "mamba3_groups", {"v": 2}, expect_local=False)  # the others are cut to match
    check_pool(host)
    sequence_ranks.record(sys.argv[1], host.world, sys.argv[2])
    warnings.simplefilter("ignore")
    with seqfuse.force_fallback():
        check(host, "mamba3", sharding_cases.CASES["mamba3"].heads)
    print("all agree", flush=True)
    host.close()


if __name__ == "__main__":
    main()
