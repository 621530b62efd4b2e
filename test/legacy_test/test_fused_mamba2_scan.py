"""fused_mamba2_scan."""

from dataclasses import replace

import mamba2_cases
import numpy as np
import pytest
from mamba2_cases import SMALL, cut, make_case
from mamba_test import ScanTest, each_dtype, each_half, in_torch, on_the_gpu, padding, zeros
from op_test import DTYPES, TOLERANCES, Case, assert_close, widened
from reference import mamba2

pytestmark = pytest.mark.brief
OP = "fused_mamba2_scan"
WIDE = dict.fromkeys(SMALL, "state")


class TestFusedMamba2Scan(ScanTest):
    op = OP
    reference = staticmethod(mamba2.fused_mamba2_scan)
    random_case = staticmethod(mamba2_cases.random_case)
    autocasts, states = tuple("xBCz"), ("initial_states", 1)
    cases = {
        "bare": make_case((2, 19, 2, 64, 128), without=["D", "z", "dt_bias"], dt_softplus=False),
        "packed_and_masked": replace(
            make_case(
                (1, 40, 4, 24, 16),
                True,
                2,
                mask=np.arange(40)[None] % 4,
                cu_seqlens=[0, 3, 3, 36, 40],
                chunk_size=256,
                dt_limit=(0.05, 0.3),
                return_final_states=True,
            ),
            dtypes=dict.fromkeys(["A", "D", "dt_bias"], "state"),
        ),
    }
    make_case, cut = staticmethod(make_case), staticmethod(cut)
    tokens, state, final = mamba2_cases.TOKENS, ("initial_states",), "return_final_states"
    matrix, chunked_fallback = "initial_states", True

    def without_forgetting(self, case):
        case.attrs["dt_softplus"] = False
        case.inputs["dt"][:], case.inputs["dt_bias"][:], case.inputs["A"][:] = 0.01, 0, -1e-3

    def give_a_large_state(self, case):
        case.inputs["initial_states"] *= 1e5
        case.inputs["A"] /= 10
        case.inputs["C"] *= 1e-3


TEST = TestFusedMamba2Scan()


@each_dtype
@on_the_gpu
@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
@pytest.mark.parametrize("dims", [(64, 64), (64, 128), (128, 64), (80, 72), (16, 256)], ids=str)
@pytest.mark.parametrize("chunks", ["", "1", "2"])
def test_segments(eager, chunks, dims, masked, dtype, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", chunks)
    mask = np.arange(410)[None] % 11 if masked else None
    case = TEST.with_states(
        (1, 410, 6, *dims), groups=2, mask=mask, cu_seqlens=[0, 20, 20, 276, 410]
    )
    case.inputs["A"] /= 8  # so that a state lasts for several segments
    # A's gradient is then beyond float16's range.
    TEST.check(eager, dtype, replace(case, dtypes={"A": "state"}))


@each_half
@on_the_gpu
@pytest.mark.parametrize("save", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"without": ["D", "z", "dt_bias"], "dt_softplus": False},
        {"dt_limit": (0.05, 0.3), "groups": 4},
        {"mask": padding(135)},
        {"wide_D": True, "without": ["z"]},
    ],
    ids=["bare", "limited", "padded", "wide_D"],
)
def test_the_chunked_kernel_takes_every_option(eager, options, save, dtype, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    case = TEST.with_states((5, 135, 4, 64, 128), save=save, **options)
    TEST.check(eager, dtype, case)
    TEST.check(eager, dtype, replace(case, dtypes=WIDE))


@on_the_gpu
def test_float16_tokens_build_a_state_beyond_their_range(eager, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    case = make_case((1, 200, 2, 16, 16), return_final_states=True)
    inputs = case.inputs
    inputs |= {name: inputs[name] * 20 + 100 for name in "xB"}
    inputs |= {"C": inputs["C"] * 1e-3, "A": inputs["A"] / 100}
    rounded = TEST.rounded(case, "float16")
    expected, _ = TEST.reference(**widened(rounded), **case.attrs)
    assert expected[1].min() > 1e5
    for actual, wanted in zip(TEST.run(eager, case, "float16")[0], expected, strict=True):
        assert_close(actual, wanted, TOLERANCES["float16"])


@on_the_gpu
def test_a_forced_kernel_that_does_not_fit_raises(eager, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    with pytest.raises(ValueError, match="asks for the chunked kernel"):
        TEST.run(eager, make_case((1, 20, 1, 9, 600)), "bfloat16")


@in_torch
@each_dtype
@pytest.mark.parametrize("key_dim", [64, 7])
def test_a_D_for_each_channel(eager, key_dim, dtype):
    TEST.check(eager, dtype, TEST.with_states((2, 70, 4, 24, key_dim), groups=2, wide_D=True))


@in_torch
@each_dtype
@pytest.mark.parametrize("key_dim", [128, 256])
def test_the_gates_of_a_real_model(eager, key_dim, dtype):
    """A's gradient multiplies each token's rounding errors by its step, which may be large."""
    case = TEST.with_states((1, 140, 4, 64, key_dim))
    mamba2_cases.give_real_gates(case)
    TEST.check(eager, dtype, replace(case, dtypes=dict.fromkeys(["A", "D", "dt_bias"], "state")))


@in_torch
@each_dtype
def test_the_softplus_holds_far_from_zero(eager, dtype):
    case = TEST.with_states((1, 70, 4, 16, 16))
    case.inputs["dt"][:, ::5] = np.random.default_rng(0).choice([-200, -30, 25, 100], (1, 14, 4))
    TEST.check(eager, dtype, case)


@each_dtype
@pytest.mark.parametrize(
    ("limit", "steps", "slopes"),
    [
        ((0.0, np.inf), [0, 0.25, 0.5, 1, 4], [0, 1, 1, 1, 1]),
        ((0.5, 2), [0.5, 0.5, 0.5, 1, 2], [0, 0, 1, 1, 0]),
        ((-np.inf, 1.0), [-1, 0.25, 0.5, 1, 1], [1, 1, 1, 1, 0]),
    ],
)
def test_a_step_beyond_the_limit_is_clipped_and_has_no_gradient(eager, limit, steps, slopes, dtype):
    """With x = B = C = 1 and no decay, y adds up the steps. One at a limit keeps its gradient."""
    inputs = dict.fromkeys("xBC", np.ones((1, 5, 1, 1))) | {"A": np.zeros(1)}
    inputs["dt"] = np.reshape([-1, 0.25, 0.5, 1, 4], (1, 5, 1))
    seed = np.eye(5)[4].reshape(1, 5, 1, 1).astype(DTYPES[dtype])
    (y,), grads = TEST.run(eager, Case(inputs, {"dt_limit": limit}), dtype, [seed])
    np.testing.assert_array_equal(y.astype(float).ravel(), np.cumsum(steps))
    np.testing.assert_array_equal(grads["dt"].astype(float).ravel(), slopes)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"C": zeros(2, 3, 1, 5)}, ValueError, r"C must be .* key_dim = 8 \(from B\)"),
        (dict.fromkeys("BC", zeros(2, 3, 3, 8)), ValueError, "B must .* divides num_heads = 4"),
        ({"dt": zeros(2, 3, 4, 6)}, ValueError, r"dt must be \[batch_size, seq_len, num_heads\]"),
        ({"A": zeros(4, 8)}, ValueError, r"A must be \[num_heads\]"),
        ({"A": zeros(4, dtype="int32")}, TypeError, "A must be float16, bfloat16"),
        ({"A": None}, TypeError, "A must be a .* (tensor|array), but is None"),
        ({"D": zeros(4, 8)}, ValueError, r"D must be .*\[num_heads, value_dim\]"),
        ({"dt_bias": zeros(3)}, ValueError, r"dt_bias must be \[num_heads\]"),
        ({"B": zeros(2, 3, 1, 8, dtype="float16")}, TypeError, "B must be float32 like x"),
        ({"z": zeros(2, 3, 24)}, ValueError, r"z must be \[batch_size, seq_len, num_heads, value"),
        ({"initial_states": zeros(1, 4, 6, 8)}, ValueError, "initial_states .* batch_size = 2"),
        (
            {"initial_states": zeros(2, 4, 6, 8, dtype="float64")},
            TypeError,
            "initial_states must be float32",
        ),
        ({"mask": zeros(2, 3, 1)}, ValueError, r"mask must be \[batch_size, seq_len\]"),
        ({"cu_seqlens": zeros(3)}, TypeError, "cu_seqlens must be int32 or int64"),
        ({"dt_limit": (0.0,)}, ValueError, r"dt_limit must be \(least, greatest\), but has 1"),
        ({"dt_limit": (1.0, 0.5)}, ValueError, "dt_limit must have least <= greatest"),
        ({"dt_limit": (0.0, np.nan)}, ValueError, "dt_limit must have least <= greatest"),
        ({"dt_limit": 1.0}, TypeError, "dt_limit must be a list, a tuple"),
        ({"dt_softplus": "yes"}, TypeError, "dt_softplus must be a bool"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **TEST.rounded(make_case((2, 3, 4, 6, 8)), "float32") | change)
