"""gated_delta_rule_step, with a state of its own and with a pool."""

from dataclasses import replace

import gated_delta_cases
import numpy as np
import pytest
from gated_delta_cases import FUSED, TOKENS, make_case, step_case
from op_test import GPU_DTYPES, TOLERANCES, OpTest, assert_close, normal, widened
from reference import gated_delta

OP = "gated_delta_rule_step"
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
each_rule = pytest.mark.parametrize("per_channel", [False, True], ids=["per_head", "per_channel"])
each_order = pytest.mark.parametrize("state_v_first", [False, True], ids=["k_first", "v_first"])
# On the GPU the first takes the step's own kernel.
each_size = pytest.mark.parametrize("dims", [(64, 24), (7, 5)], ids=str)


class TestGatedDeltaRuleStep(OpTest):
    op = OP
    reference = staticmethod(gated_delta.gated_delta_rule_step)
    random_case = staticmethod(gated_delta_cases.random_step_case)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple("qkv")
    states = ("state", 1)
    cases = {
        "flat": step_case((3, 2, 4, 64, 64), **FUSED),
        "with_axis": step_case((2, 3, 3, 12, 5), True, True, scale=2.0, state_v_first=True),
    }


TEST = TestGatedDeltaRuleStep()


@each_rule
@each_order
@pytest.mark.parametrize("dims", [(4, 4), (64, 132), (100, 68), (128, 128), (256, 36)], ids=str)
@pytest.mark.runners(hosts=["torch"], modes=["eager"])
def test_whole_and_partial_tiles(eager, dims, state_v_first, per_channel):
    case = step_case((2, 1, 2, *dims), per_channel, state_v_first=state_v_first, **FUSED)
    TEST.check(eager, "float32", case)


@each_dtype
@each_rule
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.thorough(mode="fallback")
def test_prefill_and_steps_equal_one_call_for_every_split(eager, per_channel, dtype):
    length = 67
    case = make_case((1, length, 1, 2, 16, 16), per_channel, with_state=False, **FUSED)
    inputs = eager.tensors(TEST.rounded(case, dtype), ())
    tokens, options = [inputs.pop(name) for name in TOKENS], inputs | FUSED
    scan, step = eager.F.gated_delta_rule, getattr(eager.F, OP)
    y, final = eager.arrays(scan(*tokens, output_final_state=True, **options))
    for split in range(length + 1):
        start, state = scan(*[x[:, :split] for x in tokens], output_final_state=True, **options)
        parts = [start]
        for t in range(split, length):
            part, state = step(*[x[:, t : t + 1] for x in tokens], state, **options)
            parts.append(part)
        assert_close(np.concatenate(eager.arrays(parts), 1), y, TOLERANCES[dtype])
        assert_close(eager.array(state), final, TOLERANCES[dtype])


def pool_case(dtype, indices, dims=(64, 24), **options):
    """Its inputs are rounded."""
    case = step_case((len(indices), 1, 2, *dims), **options, **FUSED)
    case.inputs["state"] = normal(5, *case.inputs["state"].shape[1:])
    return replace(case, inputs={**TEST.rounded(case, dtype), "state_indices": np.array(indices)})


def run(runner, case):
    step, attrs = getattr(runner.F, OP), case.attrs
    return runner.run_in_place(lambda **x: step(**x, **attrs), case.inputs, ["state"])


def stepped(case, **changes):
    """y and the pool after a step."""
    inputs = widened(case.inputs | changes)
    pool, indices = inputs.pop("state"), inputs.pop("state_indices")
    used = (indices >= 0) & (indices < len(pool))
    y = np.zeros(inputs["v"].shape)
    inputs |= {name: inputs[name][used] for name in TOKENS}
    (y[used], pool[indices[used]]), _ = TEST.reference(
        **inputs, state=pool[indices[used]], **case.attrs
    )
    return y, pool


@each_dtype
@each_size
@each_order
def test_a_pool_is_updated_in_place(runner, state_v_first, dims, dtype):
    if runner.mode == "autocast" and dtype == "float32" and not runner.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot cast")
    options = dict.fromkeys(["state_v_first", "per_channel"], state_v_first)
    case = pool_case(dtype, [3, -1, 0, -1], dims, **options)
    for name in TOKENS:
        case.inputs[name][1] = np.nan
    (y, pool), (expected_y, expected_pool) = run(runner, case), stepped(case)
    assert_close(y, expected_y, TOLERANCES["bfloat16" if runner.mode == "autocast" else dtype])
    assert_close(pool, expected_pool, 1e-2 if runner.mode == "autocast" else 1e-5)
    assert not y[[1, 3]].any()
    np.testing.assert_array_equal(pool[[1, 2, 4]], case.inputs["state"][[1, 2, 4]])


@each_size
@pytest.mark.parametrize("index", [5, -2, 2**40])
def test_a_bad_index_raises_or_gives_nan(eager, index, dims, monkeypatch):
    case = pool_case("float32", [index, 2], dims)
    if eager.device == "gpu":
        y, pool = run(eager, case)
        assert np.isnan(y[0]).all()
        assert_close(pool, stepped(case)[1], 1e-5)
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    tensors = eager.tensors(case.inputs, ())
    with pytest.raises(
        eager.kernel_error(ValueError),
        match=f"{OP}: state_indices must be -1, or .* but has {index}",
    ):
        eager.array(getattr(eager.F, OP)(**tensors, **case.attrs)[0])
    np.testing.assert_array_equal(eager.array(tensors["state"]), case.inputs["state"])


@each_size
@pytest.mark.runners(devices=["gpu"])
def test_a_repeated_row_gives_nan_and_stays_as_it_was(eager, dims):
    case = pool_case("float32", [1, 2, -1, 1], dims)
    y, pool = run(eager, case)
    expected_y, expected_pool = stepped(case, state_indices=np.array([-1, 2, -1, -1]))
    assert np.isnan(y[[0, 3]]).all()
    assert_close(y[1:3], expected_y[1:3], 1e-5)
    assert_close(pool, expected_pool, 1e-5)


@each_order
@pytest.mark.runners(hosts=["torch"], modes=["eager"])
def test_one_layer_of_a_pool_is_updated(eager, state_v_first):
    case = pool_case("float32", [1, 2], state_v_first=state_v_first)
    tensors, before = eager.tensors(case.inputs, ()), case.inputs["state"]
    layers = eager.tensor(np.stack([before] * 2, 1))
    getattr(eager.F, OP)(**{**tensors, "state": layers[:, 1]}, **case.attrs)
    assert_close(eager.array(layers), np.stack([before, stepped(case)[1]], 1), 1e-5)


@pytest.mark.runners(devices=["cpu"])
def test_what_a_step_cannot_do_is_named(eager):
    inputs = pool_case("float32", [1, 2]).inputs
    with pytest.raises(ValueError, match="state_indices must not repeat a row, but has 1 twice"):
        eager.call(OP, **{**inputs, "state_indices": np.array([1, 1])})
    with pytest.raises(TypeError, match=f"{OP}: state must be float32, .* but is float64"):
        eager.call(OP, **{**inputs, "state": inputs["state"].astype("float64")})
    if eager.host != "jax":  # which returns a new pool
        with pytest.raises(RuntimeError, match=f"{OP}: an update in place has no gradient"):
            getattr(eager.F, OP)(**eager.tensors(inputs, ["k"]))
    with pytest.raises(ValueError, match=r"q must be \[batch_size, 1, num_key_heads, key_dim\]"):
        eager.call(OP, **{**inputs, "q": np.zeros((2, 2, 1, 64), "float32")})
    with pytest.raises(ValueError, match=r"beta must be \[batch_size, num_heads\], but"):
        eager.call(OP, **{**inputs, "beta": inputs["beta"][:, None]})
