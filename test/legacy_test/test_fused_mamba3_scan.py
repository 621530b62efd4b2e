"""fused_mamba3_scan."""

import mamba3_cases
import numpy as np
import pytest
from mamba3_cases import Mamba3Ops, cut, make_case
from mamba_test import ScanTest, each_dtype, each_half, in_torch, on_the_gpu, torch_kernels, zeros
from op_test import DTYPES, TOLERANCES, Case, assert_close, widened
from reference import mamba3
from reference.mamba3 import STATE
from runners import kernels_only

OP = "fused_mamba3_scan"


class TestFusedMamba3Scan(Mamba3Ops, ScanTest):
    op = OP
    reference = staticmethod(mamba3.fused_mamba3_scan)
    random_case = staticmethod(mamba3_cases.random_case)
    cases = {
        "bare": make_case((2, 70, 2, 64, 128), without="dz"),
        "packed": make_case(
            (1, 75, 4, 24, 16), True, 2, cu_seqlens=[0, 3, 3, 70, 75], output_final_state=True
        ),
    }


TEST = TestFusedMamba3Scan()
run = TEST.run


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
@on_the_gpu
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize(("key_dim", "angles"), [(64, 3), (136, 40), (256, 128)])
def test_the_chunks_take_any_angles(eager, key_dim, angles, shared, dtype, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", "1")
    case = TEST.with_states((1, 140, 4, 72, key_dim), groups=2, angles=angles)
    if shared:
        case.inputs["angles"] = case.inputs["angles"][:, :, :1].copy()
    TEST.check(eager, dtype, case)


@torch_kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_angles_gradient_at_strong_decays(eager, dtype):
    """A token's own q . k is far larger than all else, and does not depend on the angles."""
    case = make_case((1, 140, 2, 64, 128))
    case.inputs["dt"] = np.random.default_rng(0).lognormal(np.log(2), 0.5, (1, 2, 140))
    case.inputs["adt"] = -12 * case.inputs["dt"]
    TEST.check(eager, dtype, case)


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
