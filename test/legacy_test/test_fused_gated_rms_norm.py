"""fused_gated_rms_norm: values, gradients, layouts and errors."""

from dataclasses import replace

import numpy as np
import pytest
from op_test import DTYPES, GPU_DTYPES, Case, OpTest, normal, scattered
from reference import norm

OP = "fused_gated_rms_norm"


def make_case(shape, random=None, **attrs):
    random = random or np.random.default_rng(shape)
    inputs = {name: normal(*shape, random=random) for name in ("x", "gate")}
    return Case(inputs | {"weight": normal(shape[-1], random=random)}, attrs)


def random_case(random):
    size, groups = int(random.choice([5, 8, 24, 64, 128, 136, 520])), int(random.choice([1, 1, 3]))
    rows = random.choice([0, 1, 2, 2, 3, 3, 5], random.integers(5))
    case = make_case(
        (*map(int, rows), groups * size),
        random,
        eps=float(random.choice([1e-6, 0.1])),
        activation=str(random.choice(["silu", "sigmoid"])),
        norm_before_gate=random.random() < 0.5,
        group_size=size if groups > 1 else None,
    )
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {"weight": "state"} if random.random() < 0.5 else {}
    return case


class TestFusedGatedRmsNorm(OpTest):
    op = OP
    reference = staticmethod(norm.fused_gated_rms_norm)
    random_case = staticmethod(random_case)
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x", "gate")
    cases = {
        "heads": replace(make_case((2, 5, 3, 64)), dtypes={"weight": "state"}),
        "groups": make_case(
            (3, 14), eps=0.1, activation="sigmoid", norm_before_gate=False, group_size=7
        ),
    }


TEST = TestFusedGatedRmsNorm()
in_torch = pytest.mark.runners(hosts=["torch"], modes=["eager"])


@in_torch
@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize("size", [16, 96, 256, 512, 1024, 2049, 5120, 8192, 8200])
def test_groups_from_one_lane_to_more_than_a_block(eager, size, dtype):
    TEST.check(eager, dtype, make_case((7, 2 * size), norm_before_gate=False, group_size=size))


@in_torch
@pytest.mark.parametrize("dtype", GPU_DTYPES)
def test_more_rows_than_the_gpu_takes_at_once(eager, dtype):
    rows = 70001 if eager.device == "gpu" else 701
    TEST.check(eager, dtype, make_case((rows, 128)))


@in_torch
@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_slices_whose_axes_do_not_merge(eager, rank):
    def layout(array):
        memory = np.full(np.add(array.shape, [1] * (array.ndim - 1) + [8]), np.nan, array.dtype)
        view = memory[tuple(map(slice, array.shape))]
        view[...] = array
        return view

    TEST.check(eager, "float16", replace(make_case((*[4, 2, 5, 3][: rank - 1], 32)), layout=layout))


@in_torch
@pytest.mark.parametrize("weight", DTYPES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_weight_of_any_dtype(eager, dtype, weight):
    TEST.check(eager, dtype, replace(make_case((5, 64)), dtypes={"weight": weight}))


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_large_values_and_rows_of_zeros_in_float16(eager, norm_before_gate):
    case = make_case((6, 64), norm_before_gate=norm_before_gate)
    case.inputs["x"] *= np.array([0, 1, 1e4, 1e4, 1, 1])[:, None]
    case.inputs["gate"] *= np.array([1, 1, 1, 100, 100, 0])[:, None]
    TEST.check(eager, "float16", case)


X = np.zeros((2, 6), "float32")


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0, ...]}, ValueError, r"x must be \[\.\.\., channels\]"),
        ({"gate": X[:, :3]}, ValueError, r"gate must be \[.*, 6\] like x, but its shape is"),
        ({"gate": X[None]}, ValueError, r"gate must be \[.*, 6\] like x, but its shape is"),
        ({"gate": X.astype("float16")}, TypeError, "gate must be float32 like x"),
        ({"weight": X[0, :3]}, ValueError, r"weight must be \[channels\] with channels = 6"),
        ({"eps": -1}, ValueError, "eps must be at least 0"),
        ({"activation": "relu"}, ValueError, "activation must be 'silu' or 'sigmoid'"),
        ({"group_size": 4}, ValueError, "group_size must divide channels = 6, but is 4"),
        ({"group_size": -3}, ValueError, "group_size must not be negative"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **{"x": X, "gate": X, "weight": X[0], **change})
