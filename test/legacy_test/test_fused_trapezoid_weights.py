"""fused_trapezoid_weights, and bwd_dtrap_ddt, which is its backward pass."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from op_test import (
    DTYPES,
    GPU_DTYPES,
    TOLERANCES,
    Case,
    OpTest,
    assert_close,
    random_bounds,
    scattered,
    widened,
)
from reference import mamba3
from runners import kernels_in_paddle_and_torch

FORWARD = ("trap", "dt")
BACKWARD = (*FORWARD, "dfactor", "dgamma_diag")
SHAPES = [
    (1, 1, 8),
    (1, 1, 16),
    (1, 2, 32),
    (2, 4, 64),
    (1, 1, 128),
    (1, 8, 64),
    (2, 16, 256),
    (4, 32, 512),
]


def make_case(names, shape, bounds=None, random=None):
    random = random or np.random.default_rng(shape)
    inputs = {name: random.standard_normal(shape) for name in names}
    for x in inputs.values() if bounds is not None else ():
        x[..., bounds[-1] :] = np.nan
    return Case(inputs if bounds is None else {**inputs, "cu_seqlens": np.array(bounds)})


def random_case(names, random):
    shape = [int(random.choice(x)) for x in ([0, 1, 1, 3], [1, 3], [0, 1, 2, 5, 64, 70, 1031])]
    end = shape[2] if random.random() < 0.6 else random.integers(shape[2] + 1)
    case = make_case(names, shape, random_bounds(random, end) if shape[0] == 1 else None, random)
    case.layout = scattered(random) if random.random() < 0.3 else None
    if random.random() < 0.5:  # only trap and its gradient are half
        case.dtypes = dict.fromkeys([*names[1:], 0, *[1] * (names is FORWARD)], "state")
    return case


class TestFusedTrapezoidWeights(OpTest):
    op = "fused_trapezoid_weights"
    reference = staticmethod(mamba3.fused_trapezoid_weights)
    random_case = staticmethod(functools.partial(random_case, FORWARD))
    gpu_dtypes = GPU_DTYPES
    cases = {
        "tail": replace(make_case(FORWARD, (2, 3, 70)), unused=(1,)),
        "packed": make_case(FORWARD, (1, 3, 19), [0, 0, 1, 4, 4, 13]),
    }


class TestBwdDtrapDdt(OpTest):
    op = "bwd_dtrap_ddt"
    reference = staticmethod(mamba3.bwd_dtrap_ddt)
    random_case = staticmethod(functools.partial(random_case, BACKWARD))
    gpu_dtypes = GPU_DTYPES
    cases = {"tail": make_case(BACKWARD, (2, 3, 70))}


@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize("values", ["small", "normal", "saturated"])
def test_bwd_dtrap_ddt_on_small_normal_and_saturated_inputs(eager, values, dtype):
    random = np.random.default_rng(0)
    for shape in SHAPES:
        inputs = make_case(BACKWARD, shape).inputs
        if values == "small":
            inputs = {name: random.uniform(-0.1, 0.1, shape) for name in inputs}
        if values == "saturated":
            inputs["trap"] = random.choice([-100.0, 100.0], shape)
        inputs = {name: x.astype(DTYPES[dtype]) for name, x in inputs.items()}
        ddt, dtrap = eager.call("bwd_dtrap_ddt", **inputs)
        expected, _ = mamba3.bwd_dtrap_ddt(**widened(inputs))
        assert_close(ddt, expected[0], TOLERANCES[dtype])
        if values == "saturated":  # where the exact values, near 4e-44, are subnormal
            assert np.abs(dtrap.astype(float)).max() < 1e-36
        else:
            assert_close(dtrap, expected[1], TOLERANCES[dtype])
        if values == "small":
            assert np.abs(np.array([ddt, dtrap], float) - expected).max() <= 1e-3


def test_nan_stays_in_its_sequence(eager):
    inputs = TestBwdDtrapDdt().rounded(make_case(BACKWARD, (1, 2, 12), [0, 3, 8, 12]), "float32")
    for name in BACKWARD:
        inputs[name][..., 3:8] = np.nan
    forward = {name: inputs[name] for name in (*FORWARD, "cu_seqlens")}
    outputs = eager.call("bwd_dtrap_ddt", **inputs) + eager.call(
        "fused_trapezoid_weights", **forward
    )
    for output in outputs:
        np.testing.assert_array_equal(np.isnan(output), np.isnan(inputs["dt"]))


def test_bad_bounds_raise_or_give_nan(eager, monkeypatch):
    inputs = TestBwdDtrapDdt().rounded(make_case(BACKWARD, (1, 3, 3), [0, 1, 6]), "float32")
    if eager.device == "gpu":
        assert np.isnan(eager.call("bwd_dtrap_ddt", **inputs)).all()
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match="bwd_dtrap_ddt: cu_seqlens must"):
        eager.call("bwd_dtrap_ddt", **inputs)


@kernels_in_paddle_and_torch
def test_bwd_dtrap_ddt_has_no_gradient(eager):
    inputs = TestBwdDtrapDdt().rounded(make_case(BACKWARD, (1, 1, 4)), "float32")
    with pytest.raises((RuntimeError, ValueError), match="this call has no gradient"):
        eager.run(eager.F.bwd_dtrap_ddt, inputs, ["dt"], [inputs["dt"]] * 2)


def test_a_bad_shape_is_named(eager):
    x = np.zeros((2, 3, 4), "float32")
    with pytest.raises(ValueError, match=r"dt must be .* seq_len = 4 \(from trap\), but has 3"):
        eager.call("fused_trapezoid_weights", x, x[..., :3].copy())
