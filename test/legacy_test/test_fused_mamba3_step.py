"""fused_mamba3_step, with a state of its own and with a pool."""

import mamba3_cases
import numpy as np
import pytest
from mamba3_cases import SCALARS, TOKENS, call, cut, make_case
from op_test import GPU_DTYPES, TOLERANCES, Case, OpTest, assert_close, widened
from reference import mamba3
from reference.mamba3 import STATE

OP = "fused_mamba3_step"
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)


class TestFusedMamba3Step(OpTest):
    op = OP
    reference = staticmethod(mamba3.fused_mamba3_step)
    random_case = staticmethod(mamba3_cases.random_step_case)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple("qkvz")
    states = mamba3_cases.WIDE
    cases = {
        "flat": Case(cut(make_case((3, 1, 2, 64, 128), True).inputs, 0)),
        "with_axis": make_case((2, 1, 4, 5, 7), True, 2, without="dz"),
    }

    def call(self, F, **arguments):
        return call(F, OP, **arguments)


TEST = TestFusedMamba3Step()


@each_dtype
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.thorough(mode="fallback")
def test_prefill_and_steps_equal_one_call_for_every_split(eager, dtype):
    inputs = eager.tensors(TEST.rounded(make_case((2, 67, 1, 16, 32)), dtype), ())
    y, final = eager.F.fused_mamba3_scan(**inputs, output_final_state=True)
    for split in range(68):
        start, state = eager.F.fused_mamba3_scan(
            **cut(inputs, slice(split)), output_final_state=True
        )
        parts = [start]
        for t in range(split, 67):
            part, state = eager.F.fused_mamba3_step(**cut(inputs, slice(t, t + 1)), state=state)
            parts.append(part)
        assert_close(np.concatenate(eager.arrays(parts), 1), eager.array(y), TOLERANCES[dtype])
        for actual, expected in zip(eager.arrays(state), eager.arrays(final), strict=True):
            assert_close(actual, expected, TOLERANCES[dtype])


def pool_inputs(dtype, indices, key_dim=64):
    inputs = cut(TEST.rounded(make_case((5, 1, 2, 24, key_dim), True), dtype), 0)
    inputs |= {name: inputs[name][: len(indices)] for name in (*SCALARS, *TOKENS)}
    return {**inputs, "state_indices": np.array(indices)}


def stepped(inputs):
    """y and the pools after a step."""
    inputs = widened(inputs)
    indices = inputs.pop("state_indices")
    used = (indices >= 0) & (indices < 5)
    own = {name: inputs[name][used] for name in (*SCALARS, *TOKENS)}
    own |= {name: inputs[name][indices[used]] for name in STATE}
    y = np.zeros(inputs["v"].shape)
    (y[used], *state), _ = mamba3.fused_mamba3_step(**inputs | own)
    for name, part in zip(STATE, state, strict=True):
        inputs[name][indices[used]] = part
    return y, *(inputs[name] for name in STATE)


@pytest.mark.parametrize(("key_dim", "dtype"), [(64, "bfloat16"), (128, "float32"), (7, "float16")])
def test_a_pool_is_updated_in_place(runner, key_dim, dtype):
    if runner.mode == "autocast" and dtype == "float32" and not runner.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot cast")
    inputs = pool_inputs(dtype, [3, -1, 0, -1], key_dim)
    for name in (*SCALARS, *TOKENS):
        inputs[name][1] = np.nan
    y, *pools = runner.run_in_place(lambda **x: call(runner.F, OP, **x), inputs, STATE)
    expected_y, *expected_pools = stepped(inputs)
    assert_close(y, expected_y, TOLERANCES["bfloat16" if runner.mode == "autocast" else dtype])
    assert not y[[1, 3]].any()
    for name, pool, expected in zip(STATE, pools, expected_pools, strict=True):
        assert_close(pool, expected, 1e-2 if runner.mode == "autocast" else 1e-5)
        np.testing.assert_array_equal(pool[[1, 2, 4]], inputs[name][[1, 2, 4]])


@pytest.mark.parametrize("key_dim", [64, 7])
@pytest.mark.parametrize("index", [5, -2, 2**40])
def test_a_bad_index_raises_or_gives_nan(eager, index, key_dim, monkeypatch):
    inputs = pool_inputs("float32", [index, 2], key_dim)
    if eager.device == "gpu":
        y, *pools = eager.run_in_place(lambda **x: call(eager.F, OP, **x), inputs, STATE)
        assert np.isnan(y[0]).all()
        for pool, expected in zip(pools, stepped(inputs)[1:], strict=True):
            assert_close(pool, expected, 1e-5)
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    tensors = eager.tensors(inputs, ())
    with pytest.raises(
        eager.kernel_error(ValueError),
        match=f"{OP}: state_indices must be -1, or .* but has {index}",
    ):
        eager.array(call(eager.F, OP, **tensors)[0])
    for name in STATE:
        np.testing.assert_array_equal(eager.array(tensors[name]), inputs[name])


@pytest.mark.runners(devices=["gpu"])
@pytest.mark.parametrize("dim", [64, 7])
def test_a_repeated_row_gives_nan_and_stays_as_it_was(eager, dim):
    inputs = pool_inputs("float32", [1, 2, -1, 1], dim)
    y, *pools = eager.run_in_place(lambda **x: call(eager.F, OP, **x), inputs, STATE)
    expected_y, *expected_pools = stepped({**inputs, "state_indices": np.array([-1, 2, -1, -1])})
    assert np.isnan(y[[0, 3]]).all()
    assert_close(y[1:3], expected_y[1:3], 1e-5)
    for pool, expected in zip(pools, expected_pools, strict=True):
        assert_close(pool, expected, 1e-5)
