"""causal_conv1d_step, with a state of its own and with a pool."""

from functools import partial

import conv_cases
import numpy as np
import pytest
from conv_cases import make_case, step_case
from op_test import GPU_DTYPES, TOLERANCES, OpTest, assert_close, normal, widened
from reference import conv

OP = "causal_conv1d_step"


class TestCausalConv1dStep(OpTest):
    op = OP
    reference = staticmethod(conv.causal_conv1d_step)
    random_case = staticmethod(conv_cases.random_step_case)
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x", "state")
    cases = {
        "flat": step_case((3, 16)),
        "with_axis": step_case((2, 1, 7), 5, bias=False, activation=None),
    }


TEST = TestCausalConv1dStep()
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
# On the GPU the first takes whole vectors.
each_size = pytest.mark.parametrize("channels", [264, 7])


@each_dtype
@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.runners(hosts=["torch"])
def test_prefill_and_steps_equal_one_call_for_every_split(eager, width, dtype):
    length = 19
    inputs = TEST.rounded(make_case((2, length, 16), width, state=False), dtype)
    options = eager.tensors(inputs, ()) | {"activation": "silu"}
    x, whole = options.pop("x"), partial(eager.F.causal_conv1d, output_final_state=True)
    y, final = eager.arrays(whole(x, **options))
    for split in range(length + 1):
        start, state = whole(x[:, :split], **options)
        parts = [start]
        for t in range(split, length):
            part, state = getattr(eager.F, OP)(x[:, t : t + 1], state=state, **options)
            parts.append(part)
        assert_close(np.concatenate(eager.arrays(parts), 1), y, TOLERANCES[dtype])
        np.testing.assert_array_equal(eager.array(state), final)


def pool_inputs(dtype, indices, channels=16, width=4):
    case = step_case((len(indices), channels), width)
    case.inputs["state"] = normal(5, channels, width - 1)
    return {**TEST.rounded(case, dtype), "state_indices": np.array(indices)}


def run(runner, inputs):
    step = getattr(runner.F, OP)
    return runner.run_in_place(lambda **x: step(**x, activation="silu"), inputs, ["state"])


def stepped(inputs):
    """y and the pool after a step."""
    inputs = widened(inputs)
    x, pool, indices = (inputs.pop(name) for name in ("x", "state", "state_indices"))
    used, y = (indices >= 0) & (indices < len(pool)), np.zeros(x.shape)
    (y[used], pool[indices[used]]), _ = TEST.reference(
        x[used], **inputs, state=pool[indices[used]], activation="silu"
    )
    return y, pool


@each_dtype
@each_size
def test_a_pool_is_updated_in_place(runner, channels, dtype):
    inputs = pool_inputs(dtype, [3, -1, 0, -1, 4], channels)
    inputs["x"][1] = np.nan
    (y, pool), (expected_y, expected_pool) = run(runner, inputs), stepped(inputs)
    assert_close(y, expected_y, TOLERANCES[dtype])
    assert not y[[1, 3]].any()
    np.testing.assert_array_equal(pool.astype(float), expected_pool)


@each_dtype
@each_size
@pytest.mark.parametrize("width", [2, 3, 4, 5])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.runners(hosts=["torch"], modes=["eager"])
def test_one_layer_of_a_pool_is_updated(eager, channels_last, width, channels, dtype):
    inputs = pool_inputs(dtype, [1, 2], channels, width)
    layers = eager.tensor(np.stack([inputs["state"]] * 2, 1))
    layers = layers.mT.contiguous().mT if channels_last else layers
    y, _ = getattr(eager.F, OP)(
        **eager.tensors(inputs, ()) | {"state": layers[:, 1]}, activation="silu"
    )
    expected_y, expected_pool = stepped(inputs)
    assert_close(eager.array(y), expected_y, TOLERANCES[dtype])
    assert_close(
        eager.array(layers), np.stack([inputs["state"].astype(float), expected_pool], 1), 0
    )


@each_size
@pytest.mark.parametrize("index", [5, -2, 2**40])
def test_a_bad_index_raises_or_gives_nan(eager, index, channels, monkeypatch):
    inputs = pool_inputs("float32", [index, 2], channels)
    if eager.device == "gpu":
        y, pool = run(eager, inputs)
        assert np.isnan(y[0]).all()
        np.testing.assert_array_equal(pool, stepped(inputs)[1])
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    tensors = eager.tensors(inputs, ())
    with pytest.raises(
        eager.kernel_error(ValueError),
        match=f"{OP}: state_indices must be -1, or .* but has {index}",
    ):
        eager.array(getattr(eager.F, OP)(**tensors)[0])
    np.testing.assert_array_equal(eager.array(tensors["state"]), inputs["state"])


@each_size
@pytest.mark.runners(devices=["gpu"])
@pytest.mark.parametrize("skipped", [40, 300])
def test_a_repeated_row_gives_nan_and_stays_as_it_was(eager, channels, skipped):
    indices = np.array([1, 2, *[-1] * skipped, 1])
    inputs = pool_inputs("float32", indices, channels)
    y, pool = run(eager, inputs)
    expected = stepped(inputs | {"state_indices": np.where(indices == 1, -1, indices)})
    assert np.isnan(y[[0, -1]]).all()
    assert_close(y[1:-1], expected[0][1:-1], TOLERANCES["float32"])
    np.testing.assert_array_equal(pool, expected[1])


@pytest.mark.runners(devices=["cpu"])
def test_what_a_step_cannot_do_is_named(eager):
    inputs = pool_inputs("float32", [1, 2])
    with pytest.raises(ValueError, match="state_indices must not repeat a row, but has 1 twice"):
        eager.call(OP, **{**inputs, "state_indices": np.array([1, 1])})
    with pytest.raises(TypeError, match=f"{OP}: state must be float32, bfloat16 or float16, but"):
        eager.call(OP, **{**inputs, "state": inputs["state"].astype("float64")})
    if eager.host != "jax":  # which returns a new pool
        with pytest.raises(RuntimeError, match=f"{OP}: an update in place has no gradient"):
            getattr(eager.F, OP)(**eager.tensors(inputs, ["x"]))
    with pytest.raises(ValueError, match=r"x must be \[batch_size, 1, channels\]"):
        eager.call(OP, **{**inputs, "x": np.zeros((2, 2, 16), "float32")})
