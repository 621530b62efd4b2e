"""`sequence_group` in one process, whose ranks take turns. test/hosts/ has the real groups."""

import numpy as np
import pytest
import runners
from op_test import GPU_DTYPES
from sequence_group_cases import group_of, make_splits

NAMES = list(make_splits([0, 1, 2], False))
each_op = pytest.mark.parametrize("name", NAMES)
each_mask = pytest.mark.parametrize("masked", [False, True])


def check(runner, split, dtype):
    """A rank's outputs need only the earlier ranks, and its gradients only the later ones."""
    size, sent, results = len(split.stretches), {}, []
    for rank in range(size):
        split.run_rank(runner, group_of(runner, rank, size, sent), rank, dtype, backward=False)
    for rank in reversed(range(size)):
        group = group_of(runner, rank, size, sent)
        results.insert(0, split.run_rank(runner, group, rank, dtype))
        assert group.calls == 2, "each direction must have one exchange"
    split.check(runners.make(runner.host, "eager", "cpu"), results, dtype)


@each_op
@each_mask
@pytest.mark.thorough(mode="fallback")
@pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager", "fallback"], devices=["cpu"])
def test_uneven_stretches(runner, masked, name):
    check(runner, make_splits([0, 2, 3, 7, 9], masked)[name], "float64")


@each_op
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["cpu"])
def test_ranks_without_tokens(runner, name):
    check(runner, make_splits([0, 0, 3, 3, 5, 5], True)[name], "float64")


@each_op
@pytest.mark.runners(hosts=["torch"], modes=["fallback"])
def test_the_fallback_in_float32(runner, name):
    check(runner, make_splits([0, 2, 3, 5], True)[name], "float32")


@each_op
@each_mask
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager"])
def test_odd_sizes_in_each_dtype(runner, dtype, masked, name):
    if (runner.host, runner.device) == ("paddle", "cpu") and dtype != "float32":
        pytest.skip("Paddle's own ops lack half precision on the CPU")
    check(runner, make_splits([0, 20, 37, 60], masked, 21, 13)[name], dtype)


@pytest.mark.parametrize("name", NAMES[:-2])
@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize(
    ("key_dim", "value_dim", "chunks", "masked"),
    [(64, 72, "1", True), (128, 128, "", False), (120, 56, "3", True), (136, 64, "2", False)],
)
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
def test_chunked_kernels(runner, masked, chunks, value_dim, key_dim, dtype, name, monkeypatch):
    if key_dim <= 128:  # not all wider keys fit the shared memory
        monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", chunks)
    check(runner, make_splits([0, 128, 150, 430, 500], masked, key_dim, value_dim)[name], dtype)


@each_op
@pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager"], devices=["cpu"])
def test_bad_arguments(runner, name):
    split = make_splits([0, 2, 4], False)[name]
    tensors, group = runner.tensors(split.case.inputs, ()), group_of(runner, 0, 2, {})
    with pytest.raises(TypeError, match=f"{split.op}: sequence_group must be a process group"):
        split.call(runner.F, "time", **tensors)
    for other in ("cu_seqlens", "state_indices", "has_initial_state", "snapshot_every"):
        with pytest.raises(ValueError, match=f"sequence_group and {other} cannot be given"):
            split.call(runner.F, group, **tensors, **{other: runner.tensor(np.arange(2))})
    with pytest.raises(ValueError, match=f"{split.op}: mask must"):
        split.call(runner.F, group, **tensors, mask=runner.tensor(np.ones((2, 5), bool)))
