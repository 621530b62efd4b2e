"""fused_mamba3_scan. On the GPU, half inputs take the chunked kernels."""

from dataclasses import replace

import mamba3_cases
import numpy as np
import pytest
from mamba3_cases import cut, make_case
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, Case, OpTest, assert_close, widened
from reference import mamba3
from reference.mamba3 import STATE
from runners import kernels_only

OP = "fused_mamba3_scan"
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
each_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
in_torch = pytest.mark.runners(hosts=["torch"])


class TestFusedMamba3Scan(OpTest):
    op = OP
    reference = staticmethod(mamba3.fused_mamba3_scan)
    random_case = staticmethod(mamba3_cases.random_case)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple("qkvz")
    states = mamba3_cases.WIDE
    cases = {
        "bare": make_case((2, 70, 2, 64, 128), without="dz"),
        "packed": make_case(
            (1, 75, 4, 24, 16), True, 2, cu_seqlens=[0, 3, 3, 70, 75], output_final_state=True
        ),
    }

    def call(self, F, **arguments):
        return mamba3_cases.call(F, OP, **arguments)


TEST = TestFusedMamba3Scan()


def run(runner, case, dtype, seeds=()):
    """The outputs, and with `seeds` the gradients too."""
    inputs = TEST.rounded(case, dtype)
    wrt = [name for name in inputs if name != "cu_seqlens" and len(seeds)]
    return runner.run(lambda **x: TEST.call(runner.F, **x, **case.attrs), inputs, wrt, seeds)


@in_torch
@each_half
@pytest.mark.parametrize("dims", [(64, 64), (64, 128), (128, 64), (128, 128)], ids=str)
@pytest.mark.parametrize("chunks", ["", "1", "2"])
@kernels_only
def test_segments(eager, chunks, dims, dtype, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", chunks)
    bounds = [0, 20, 20, 276, 410]
    case = make_case(
        (1, 410, 2, *dims), True, angles=32, cu_seqlens=bounds, output_final_state=True
    )
    case.inputs["adt"] /= 4  # so that a state lasts for several segments
    TEST.check(eager, dtype, case)


@in_torch
@each_dtype
@pytest.mark.parametrize(
    "adts", [[0], [-3], [0.01, -0.01], [0, -1e-6, -0.3, -200, -np.inf]], ids=str
)
def test_every_decay_is_right(eager, adts, dtype):
    case = make_case((1, 140, 2, 64, 64), True, output_final_state=True)
    random = np.random.default_rng(0)
    case.inputs["adt"] = random.choice(np.array(adts, float), (1, 2, 140))
    case.inputs["trap"][..., 1::3] = random.choice([-100, 100], (1, 2, 47))
    TEST.check(eager, dtype, case)


@each_dtype
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize(
    "shape", [(1, 4099, 2, 64, 128), (2, 20, 1, 530, 600), (1, 70, 2, 256, 32)]
)
def test_long_sequences_and_large_heads(eager, shape, dtype):
    TEST.check(eager, dtype, make_case(shape, True, output_final_state=True))


@in_torch
@each_dtype
@pytest.mark.thorough(mode="fallback")
def test_the_turn_is_right_at_token_65536(eager, dtype):
    """Only the first token and the last 64 have a v, and nothing decays."""
    if eager.mode == "fallback" and dtype != "float32":
        pytest.skip("the fallback widens its inputs, and takes long over these")
    seq_len = 65537
    case = make_case((1, seq_len, 1, 8, 16), angles=8, output_final_state=True, without="dz")
    case.inputs["angles"] += 1
    case.inputs["adt"][:] = case.inputs["v"][:, 1:-64] = 0
    (y, theta, *_), _ = run(eager, case, dtype)

    # One token in place of those between has the same effect.
    inputs = widened(TEST.rounded(case, dtype))
    steps = np.tanh(inputs["angles"][0, 2:-64, 0]) * inputs["dt"][0, 0, 2:-64, None]
    short = cut(inputs, np.r_[0, 1, 2, seq_len - 64 : seq_len])
    short["dt"][..., 2], short["angles"][0, 2, 0] = 2, np.arctanh(steps.sum(0) % 2 / 2)
    (expected, expected_theta, *_), _ = mamba3.fused_mamba3_scan(True, **short)
    assert_close(y[:, -64:], expected[:, -64:], TOLERANCES[dtype])
    assert np.abs(np.exp(1j * theta) - np.exp(1j * expected_theta)).max() < TOLERANCES[dtype]


def counting_case(seq_len, heads=1, **attrs):
    """q = k = e0, v = 1, dt = 1, and the rest 0."""
    inputs = make_case((1, seq_len, heads, 16, 16), without="dz").inputs
    inputs = {name: np.full_like(x, name in ("v", "dt")) for name, x in inputs.items()}
    inputs["q"][..., 0] = inputs["k"][..., 0] = 1
    return Case(inputs, attrs)


@each_dtype
@pytest.mark.parametrize(("seq_len", "heads"), [(1, 1), (20, 1), (50, 6)])
def test_the_trapezoid_counts_half_of_the_newest_token(eager, seq_len, heads, dtype):
    seed = np.ones((1, seq_len, heads, 16), DTYPES[dtype])
    (y,), grads = run(eager, counting_case(seq_len, heads), dtype, [seed])
    t = np.arange(seq_len)[:, None, None] + np.zeros(y.shape)
    np.testing.assert_array_equal(y.astype(float), t + 0.5)
    np.testing.assert_array_equal(grads["v"].astype(float), seq_len - 0.5 - t)


@in_torch
@each_half
def test_the_gradient_of_d_survives_terms_that_nearly_cancel(eager, dtype):
    case = counting_case(2)
    case.inputs.update(d=np.zeros(1), z=np.ones((1, 2, 1, 16)))
    seed = np.ones((1, 2, 1, 16), DTYPES[dtype])
    seed[:, 1] = -127 / 128
    _, grads = run(eager, case, dtype, [seed])
    assert_close(grads["d"], np.array([16 / 128 / (1 + np.exp(-1))]), TOLERANCES[dtype])


@each_dtype
def test_a_step_goes_on_from_a_scan(eager, dtype):
    (_, *state), _ = run(eager, counting_case(3, output_final_state=True), dtype)
    inputs = TEST.rounded(counting_case(1), dtype) | dict(zip(STATE, state, strict=True))
    (y, *_), _ = eager.run(lambda **x: mamba3_cases.call(eager.F, "fused_mamba3_step", **x), inputs)
    np.testing.assert_array_equal(y.astype(float), np.full((1, 1, 1, 16), 3.5))


@each_dtype
def test_a_packed_batch_equals_its_sequences_alone(eager, dtype):
    bounds = [0, 17, 17, 145, 212]
    case = make_case((1, 212, 2, 64, 64), True, cu_seqlens=bounds, output_final_state=True)
    rounded = TEST.rounded(case, dtype)
    seeds = [rounded[name] for name in ("v", *STATE)]
    (y, *state), grads = run(eager, case, dtype, seeds)
    for row in (0, 2, 3):
        steps, rows = np.s_[bounds[row] : bounds[row + 1]], np.s_[row : row + 1]

        def part(tensors, steps=steps, rows=rows):
            own = cut({name: x for name, x in tensors.items() if name != "cu_seqlens"}, steps)
            return {name: x[rows] if name in STATE else x for name, x in own.items()}

        own_seeds = [seeds[0][:, steps], *(seed[rows] for seed in seeds[1:])]
        outputs, own_grads = run(eager, replace(case, inputs=part(case.inputs)), dtype, own_seeds)
        for whole, alone in zip([y[:, steps], *(x[rows] for x in state)], outputs, strict=True):
            np.testing.assert_array_equal(whole, alone)
        for name, grad in part(grads).items():
            if name not in ("q_bias", "k_bias", "d"):
                np.testing.assert_array_equal(grad, own_grads[name])


@each_dtype
@pytest.mark.parametrize("bounds", [[0, 1, 6], [1, 2, 3], [0, -(2**40), 3]])
def test_bad_bounds_raise_or_give_nan(eager, bounds, dtype, monkeypatch):
    case = make_case((1, 3, 1, 64, 64), True, cu_seqlens=bounds, output_final_state=True)
    if eager.device == "gpu":
        outputs, grads = run(eager, case, dtype, [case.inputs["v"].astype(DTYPES[dtype])])
        del grads["d"]  # which no bound affects
        assert all(np.isnan(x).all() for x in (*outputs, *grads.values()))
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"{OP}: cu_seqlens must"):
        run(eager, case, dtype)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": zeros(2, 3, 1, 5)}, ValueError, r"k must be .* key_dim = 8 \(from q\)"),
        ({"dt": zeros(2, 3, 4)}, ValueError, r"dt must be \[batch_size, num_heads, seq_len\]"),
        ({"q": zeros(2, 3, 3, 8), "k": zeros(2, 3, 3, 8)}, ValueError, "q must .* divides num_h"),
        ({"angles": zeros(2, 3, 4, 5)}, ValueError, "angles must have num_angles <= key_dim / 2"),
        ({"z": zeros(2, 3, 4, 6, dtype="float16")}, TypeError, "z must be float32 like v"),
        ({"adt": zeros(2, 4, 3, dtype="float64")}, TypeError, "adt must be float32"),
        ({"d": zeros(4, 1)}, ValueError, r"d must be \[num_heads\]"),
        ({"initial_state": zeros(2)}, TypeError, r"initial_state must be a tuple \(theta, s,"),
        ({"initial_state": [None] * 3}, ValueError, "initial_state must be .* but has 3 items"),
        ({"initial_state": [None] * 4}, TypeError, "each item of initial_state must be a tensor"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **{**TEST.rounded(make_case((2, 3, 4, 6, 8)), "float32"), **change})


@pytest.mark.runners(devices=["gpu"])
def test_the_gpu_has_no_float64(eager):
    with pytest.raises(
        eager.kernel_error(TypeError), match="v must be float32, float16 or bfloat16 on the GPU"
    ):
        run(eager, make_case((1, 2, 1, 4, 4)), "float64")
