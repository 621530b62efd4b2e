"""causal_conv1d: values, gradients, layouts, masks, packed batches and errors."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import conv_cases
import numpy as np
import pytest
from conv_cases import make_case, sliced, transposed
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, OpTest, assert_close
from reference import conv

OP = "causal_conv1d"


class TestCausalConv1d(OpTest):
    op = OP
    reference = staticmethod(conv.causal_conv1d)
    random_case = staticmethod(conv_cases.random_case)
    random_count = 100
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x", "initial_state")
    cases = {
        "plain": make_case((2, 19, 16), bias=False, state=False),
        "masked": replace(
            make_case((2, 5, 7), 3, mask=[[0, 0, 1, 1, 1], [1, 0, 1, 0, 0]], activation=None),
            dtypes={"weight": "state"},
        ),
        "packed": make_case((1, 14, 8), cu_seqlens=[0, 2, 2, 11]),
    }

    def has_empty_tensor(self, case):
        """A filter of width 1 has an empty state."""
        return super().has_empty_tensor(case) or case.inputs["weight"].shape[1] == 1


TEST = TestCausalConv1d()
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
each_order = pytest.mark.parametrize(
    "layout", [None, sliced, transposed], ids=["dense", "slice", "view"]
)
in_torch = pytest.mark.runners(hosts=["torch"], modes=["eager"])


@each_order
@in_torch
@pytest.mark.parametrize("width", range(1, 9))
def test_each_width_over_several_tiles(eager, width, layout):
    TEST.check(eager, "float16", replace(make_case((2, 147, 136), width), layout=layout))


@in_torch
@pytest.mark.parametrize("seq_len", [*range(1, 20), *range(62, 70), 83])
def test_each_place_where_a_sequence_can_end(eager, seq_len):
    for layout in (None, transposed):
        TEST.check(eager, "float16", replace(make_case((2, seq_len, 16)), layout=layout))


@in_torch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("offset", range(8))
def test_steps_last_at_each_offset_in_a_vector(eager, dtype, offset):
    def layout(array):
        if array.ndim != 3:
            return array
        memory = np.pad(array, [(0, 0), (offset, 0), (0, 0)], constant_values=np.nan)
        return transposed(memory)[:, offset:]

    case = make_case((1, 400, 139), [4, 8][offset % 3 == 0], cu_seqlens=[0, 5, 270, 400])
    TEST.check(eager, dtype, replace(case, layout=layout))


@in_torch
@pytest.mark.parametrize("weight", DTYPES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_parameters_of_any_dtype(eager, dtype, weight):
    TEST.check(eager, dtype, replace(make_case((2, 9, 16)), dtypes={"weight": weight}))
    TEST.check(eager, dtype, replace(make_case((2, 9, 16)), dtypes={"bias": weight}))


@each_order
@in_torch
def test_padding_that_is_longer_than_a_tile(eager, layout):
    steps = np.arange(1100)
    holes = (steps < 2) | (steps == 500) | (steps > 900)
    mask = np.stack([steps >= 1000, steps < 70, holes, steps < 0]).astype("float32")
    TEST.check(eager, "float32", replace(make_case((4, 1100, 8), mask=mask), layout=layout))


@each_order
@each_dtype
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
def test_more_tiles_than_the_gpu_has_blocks(eager, dtype, layout):
    TEST.check(eager, dtype, replace(make_case((3, 5003, 520)), layout=layout))


@in_torch
@pytest.mark.parametrize("width", [1, 3, 4, 6])
def test_an_infinity_reaches_only_its_window(eager, width):
    inputs = TEST.rounded(make_case((1, 90, 8), width), "float32")
    inputs["x"][0, 20] = np.inf
    y, _ = eager.call(OP, **inputs)
    assert np.flatnonzero(~np.isfinite(y[0]).all(1)).tolist() == list(range(20, 20 + width))


@each_dtype
@pytest.mark.runners(hosts=["torch"])
def test_a_packed_batch_equals_its_sequences_alone(eager, dtype):
    bounds = [0, 1, 1, 3, 70, 200, 203]
    case = make_case((1, bounds[-1], 24), cu_seqlens=bounds)
    inputs = TEST.rounded(case, dtype)

    def run(inputs):
        seeds = [inputs["x"], inputs["initial_state"]]
        call = partial(getattr(eager.F, OP), **case.attrs)
        outputs, grads = eager.run(call, inputs, ["x", "initial_state"], seeds)
        return [outputs[0], grads["x"]], [outputs[1], grads["initial_state"]]

    tokens, states = run(inputs)
    del inputs["cu_seqlens"]
    for n, (begin, end) in enumerate(pairwise(bounds)):
        own = {"x": inputs["x"][:, begin:end], "initial_state": inputs["initial_state"][n : n + 1]}
        own_tokens, own_states = run(inputs | own)
        for packed, alone in zip(tokens, own_tokens, strict=True):
            assert_close(packed[:, begin:end], alone, TOLERANCES[dtype])
        for packed, alone in zip(states, own_states, strict=True):
            assert_close(packed[n : n + 1], alone, TOLERANCES[dtype])


def test_bad_bounds_raise_or_give_nan(eager, monkeypatch):
    case = make_case((1, 3, 8), mask=[[1, 0, 1]], cu_seqlens=[0, 1, 6])
    inputs = TEST.rounded(case, "float32")
    call = partial(getattr(eager.F, OP), **case.attrs)
    arguments = call, inputs, ["x", "weight", "bias", "initial_state"], [np.ones_like(inputs["x"])]
    if eager.device == "gpu":
        outputs, grads = eager.run(*arguments)
        assert all(np.isnan(x).all() for x in (*outputs, *grads.values()))
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"{OP}: cu_seqlens must end at or before seq_len = 3"):
        eager.run(*arguments)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": zeros(2, 6)}, ValueError, r"x must be \[batch_size, seq_len, channels\]"),
        ({"x": zeros(2, 5, 6, dtype="int32")}, TypeError, "x must be float16, bfloat16"),
        ({"weight": zeros(6, 1, 4)}, ValueError, r"weight must be \[channels, width\]"),
        ({"weight": zeros(5, 4)}, ValueError, "weight must be .* channels = 6"),
        ({"weight": zeros(6, 9)}, ValueError, "weight must have a width of 1 to 8, but has 9"),
        ({"bias": zeros(5)}, ValueError, "bias must be .* channels = 6"),
        ({"activation": "gelu"}, ValueError, "activation must be None or 'silu', but is 'gelu'"),
        ({"initial_state": zeros(2, 6, 4)}, ValueError, "initial_state must be .* width - 1 = 3"),
        ({"initial_state": zeros(2, 6, 3, dtype="float16")}, TypeError, "initial_state must be f"),
        ({"mask": zeros(2, 4)}, ValueError, "mask must be .* seq_len = 5"),
        ({"cu_seqlens": np.array([0, 5])}, ValueError, "x must have batch_size = 1 with cu_seq"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **{"x": zeros(2, 5, 6), "weight": zeros(6, 4), **change})
