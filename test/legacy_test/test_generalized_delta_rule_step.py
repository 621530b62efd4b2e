"""generalized_delta_rule_step, with a state of its own and with a pool."""

import delta_rule_cases
import numpy as np
import pytest
from delta_rule_cases import tokens
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, Case, OpTest, assert_close, normal, widened
from reference import rwkv7

OP = "generalized_delta_rule_step"
RANDOM = np.random.default_rng(0)
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)


class TestGeneralizedDeltaRuleStep(OpTest):
    op = OP
    reference = staticmethod(rwkv7.generalized_delta_rule_step)
    random_case = staticmethod(delta_rule_cases.random_step_case)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple("rkvab")
    states = ("state", 1)
    cases = {
        "flat": Case({**tokens((3, 2, 64, 64), RANDOM), "state": normal(3, 2, 64, 64)}),
        "with_axis": Case(
            {**tokens((2, 1, 3, 12, 5), RANDOM, "logit"), "state": normal(2, 3, 5, 12)},
            {"decay": "logit", "scale": 2.0},
        ),
    }


def rounded(inputs, dtype):
    return {name: x.astype(DTYPES[dtype]) for name, x in inputs.items()}


@each_dtype
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.thorough(mode="fallback")
def test_prefill_and_steps_equal_one_call_for_every_split(eager, dtype):
    inputs = eager.tensors(rounded(tokens((2, 34, 1, 64, 64), RANDOM), dtype), ()).values()
    y, final = eager.arrays(eager.F.generalized_delta_rule(*inputs))
    for split in range(35):
        start, state = eager.F.generalized_delta_rule(*[x[:, :split] for x in inputs])
        parts = [start]
        for t in range(split, 34):
            part, state = getattr(eager.F, OP)(*[x[:, t : t + 1] for x in inputs], state)
            parts.append(part)
        assert_close(np.concatenate(eager.arrays(parts), 1), y, TOLERANCES[dtype])
        assert_close(eager.array(state), final, TOLERANCES[dtype])


def pool_inputs(dtype, indices, dim=64):
    inputs = rounded(tokens((len(indices), 2, dim, 24), RANDOM), dtype)
    pool = normal(5, 2, 24, dim).astype("float32")
    return {**inputs, "state": pool, "state_indices": np.array(indices)}


def stepped(inputs):
    """y and the pool after a step."""
    inputs = widened(inputs)
    pool, indices = inputs.pop("state"), inputs.pop("state_indices")
    used = (indices >= 0) & (indices < len(pool))
    y = np.zeros(inputs["v"].shape)
    own = {name: x[used] for name, x in inputs.items()}
    (y[used], pool[indices[used]]), _ = rwkv7.generalized_delta_rule_step(
        **own, state=pool[indices[used]]
    )
    return y, pool


@each_dtype
@pytest.mark.parametrize("dim", [64, 7])
def test_a_pool_is_updated_in_place(runner, dim, dtype):
    if runner.mode == "autocast" and dtype == "float32" and not runner.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot cast")
    inputs = pool_inputs(dtype, [3, -1, 0, -1], dim)
    for x in "rwkvab":
        inputs[x][1] = np.nan
    y, pool = runner.run_in_place(lambda **x: getattr(runner.F, OP)(**x), inputs, ["state"])
    expected_y, expected_pool = stepped(inputs)
    assert_close(y, expected_y, TOLERANCES["bfloat16" if runner.mode == "autocast" else dtype])
    assert_close(pool, expected_pool, 1e-2 if runner.mode == "autocast" else 1e-5)
    assert not y[[1, 3]].any()
    np.testing.assert_array_equal(pool[[1, 2, 4]], inputs["state"][[1, 2, 4]])


@pytest.mark.parametrize("dim", [64, 7])
@pytest.mark.parametrize("index", [5, -2, 2**40])
def test_a_bad_index_raises_or_gives_nan(eager, index, dim, monkeypatch):
    inputs = pool_inputs("float32", [index, 2], dim)
    if eager.device == "gpu":
        y, pool = eager.run_in_place(lambda **x: getattr(eager.F, OP)(**x), inputs, ["state"])
        assert np.isnan(y[0]).all()
        assert_close(pool, stepped(inputs)[1], 1e-5)
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    tensors = eager.tensors(inputs, ())
    with pytest.raises(
        eager.kernel_error(ValueError),
        match=f"{OP}: state_indices must be -1, or .* but has {index}",
    ):
        eager.array(getattr(eager.F, OP)(**tensors)[0])
    np.testing.assert_array_equal(eager.array(tensors["state"]), inputs["state"])


@pytest.mark.runners(devices=["cpu"])
def test_what_a_pool_cannot_do_is_named(eager):
    step, inputs = getattr(eager.F, OP), pool_inputs("float32", [1, 2])
    with pytest.raises(ValueError, match="state_indices must not repeat a row, but has 1 twice"):
        eager.call(OP, **{**inputs, "state_indices": np.array([1, 1])})
    with pytest.raises(TypeError, match=f"{OP}: state must be float32, .* but is float64"):
        eager.call(OP, **{**inputs, "state": inputs["state"].astype("float64")})
    if eager.host != "jax":  # which returns a new pool
        with pytest.raises(RuntimeError, match=f"{OP}: an update in place has no gradient"):
            step(**eager.tensors(inputs, ["k"]))
    with pytest.raises(ValueError, match=r"r must be \[batch_size, 1, num_heads, key_dim\]"):
        eager.call(OP, **{**inputs, "r": np.zeros((2, 2, 2, 64), "float32")})


@pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager"], devices=["cpu"])
def test_a_view_of_a_pool_is_updated_or_refused(eager):
    inputs = pool_inputs("float32", [1, 2])
    tensors = eager.tensors(inputs, ())
    layers = eager.tensor(np.stack([inputs["state"]] * 2, 1))
    tensors["state"] = layers[:, 1]
    if eager.host == "paddle":
        with pytest.raises(ValueError, match="state is updated in place, so it must be contiguous"):
            getattr(eager.F, OP)(**tensors)
    else:
        getattr(eager.F, OP)(**tensors)
        assert_close(eager.array(layers), np.stack([inputs["state"], stepped(inputs)[1]], 1), 1e-5)


@pytest.mark.runners(devices=["gpu"])
@pytest.mark.parametrize("dim", [64, 7])
def test_a_repeated_row_gives_nan_and_stays_as_it_was(eager, dim):
    inputs = pool_inputs("float32", [1, 2, -1, 1], dim)
    y, *pools = eager.run_in_place(lambda **x: getattr(eager.F, OP)(**x), inputs, ["state"])
    expected_y, *expected_pools = stepped({**inputs, "state_indices": np.array([-1, 2, -1, -1])})
    assert np.isnan(y[[0, 3]]).all()
    assert_close(y[1:3], expected_y[1:3], 1e-5)
    for pool, expected in zip(pools, expected_pools, strict=True):
        assert_close(pool, expected, 1e-5)
