"""generalized_delta_rule. On the GPU, heads whose sizes are multiples of 8 run in chunks."""

from dataclasses import replace
from itertools import product

import delta_rule_cases
import numpy as np
import pytest
from delta_rule_cases import make_case
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, OpTest, assert_close
from reference import rwkv7
from runners import kernels_in_paddle_and_torch, kernels_only

import seqfuse

OP = "generalized_delta_rule"
HALVES = ["bfloat16", "float16"]
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
each_dim = pytest.mark.parametrize("dim", [64, 128, 256])
on_a_gpu = pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
MIX = [0, 1e-6, 0.3, 0.9999, 1]


class TestGeneralizedDeltaRule(OpTest):
    op = OP
    reference = staticmethod(rwkv7.generalized_delta_rule)
    random_case = staticmethod(delta_rule_cases.random_case)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple("rkvab")
    states = ("initial_state", 1)
    cases = {
        "bare": make_case((2, 19, 2, 64, 64), output_final_state=False),
        "packed": make_case((1, 40, 2, 16, 24), 4, cu_seqlens=[0, 3, 3, 36, 40], decay="logit"),
        "masked": replace(
            make_case(
                (2, 18, 1, 128, 128),
                1,
                mask=np.arange(36).reshape(2, 18, 1, 1) % 3,
                head_first=True,
                decay="log",
                scale=0.25,
            ),
            unused=(1,),
        ),
    }


TEST = TestGeneralizedDeltaRule()


def run(runner, case, dtype, seeds=()):
    """The outputs, and with `seeds` the gradients too."""
    inputs = TEST.rounded(case, dtype)
    wrt = [name for name in inputs if name in (*"rwkvab", "initial_state") and len(seeds)]
    return runner.run(lambda **x: TEST.call(runner.F, **x, **case.attrs), inputs, wrt, seeds)


@each_dtype
@each_dim
@pytest.mark.parametrize("form", ["double_exp", "log"])
@pytest.mark.parametrize("d", [*MIX, 0.01, 0.1, MIX], ids=str)
def test_every_decay_is_right(eager, d, form, dim, dtype):
    case = make_case((1, 32, 1, dim, dim), 1, d=d, decay=form)
    # With a float32 w, a gradient near 1e-6 stays clear of float16's subnormals.
    TEST.check(eager, dtype, replace(case, dtypes={"w": "state"}) if d == 1e-6 else case)


@pytest.mark.parametrize(
    ("dtype", "dim"), [*product(HALVES, [64, 128, 256]), ("float32", 64), ("float32", 128)]
)
@pytest.mark.parametrize("chunks", ["", "1", "3"])
@kernels_only
def test_segments_with_a_few_chunks_out_of_range(eager, chunks, dim, dtype, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", chunks)
    mask = np.arange(230)[None] % 11
    case = make_case((1, 230, 2, dim, dim - 8), 4, mask=mask, cu_seqlens=[0, 20, 20, 181, 230])
    case.inputs["w"] -= 2  # so that a state lasts for several segments
    case.inputs["w"][0, [5, 70, 71, 150], 0, 3] = [4, np.inf, 3, 200]
    TEST.check(eager, dtype, case)


@each_dtype
@on_a_gpu
@pytest.mark.parametrize("log", [-2, -4.9, -10, -30, 0.05, [0, -5, -30, 0.5]], ids=str)
def test_every_decay_stays_on_the_tensor_cores(eager, log, dtype, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    case = make_case((2, 70, 2, 128, 128), 2, d=np.exp(log), decay="log", scale=0.7)
    TEST.check(eager, dtype, replace(case, dtypes={"w": "state"}))


@on_a_gpu
@pytest.mark.parametrize("save", [False, True])
@pytest.mark.parametrize("d", [None, MIX], ids=["usual", "mixed"])
@pytest.mark.parametrize(
    ("dtype", "key_dim", "value_dim"),
    [("bfloat16", 64, 64), ("bfloat16", 128, 128), ("float16", 120, 56), ("float32", 64, 64)],
)
def test_training_with_99_kib_of_shared_memory(
    eager, dtype, key_dim, value_dim, d, save, monkeypatch
):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SHARED_KIB", "99")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", "2")
    TEST.check(eager, dtype, make_case((2, 70, 2, key_dim, value_dim), 2, d=d, save=save))


@each_dtype
@on_a_gpu
@pytest.mark.parametrize("states", [None, 1, 3])
@pytest.mark.parametrize("dims", [(32, 32), (72, 200)], ids=str)
def test_training_on_one_token_starts_with_a_step(eager, dims, states, dtype):
    case = make_case((3, 1, 2, *dims), states, save=True)
    TEST.check(eager, dtype, case)
    TEST.check(eager, dtype, replace(case, wrt=slice(0)))
    assert seqfuse.last_scan_path() == "step"


@on_a_gpu
@pytest.mark.parametrize(("dtype", "key_dim"), [("bfloat16", 256), ("float32", 128)])
def test_inference_runs_in_chunks_where_training_does_not_fit(eager, dtype, key_dim, monkeypatch):
    monkeypatch.setenv("SEQFUSE_SHARED_KIB", "163")
    case = make_case((1, 40, 2, key_dim, 64), 1)
    TEST.check(eager, dtype, case)
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    TEST.check(eager, dtype, replace(case, wrt=slice(0)))


@pytest.mark.parametrize("size", [1e4, 1e5, 1e7])
def test_a_large_state_beside_float16_tokens(eager, size):
    """S a is beyond float16's range, and y is not."""
    case = make_case((1, 70, 2, 64, 64), 1)
    case.inputs["initial_state"] *= size
    case.inputs["r"] *= 1e3 / size
    TEST.check(eager, "float16", replace(case, wrt=slice(0)))


@each_dtype
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 4099, 1, 64, 64),
        (1, 2000, 2, 128, 128),
        (1, 2000, 1, 200, 256),
        (1, 1500, 2, 64, 264),
        (2, 20, 1, 600, 9),
    ],
)
def test_long_sequences_and_large_heads(eager, shape, dtype):
    case = make_case(shape, 1)
    case.inputs["w"] -= 4
    TEST.check(eager, dtype, case)


@pytest.mark.runners(hosts=["torch"], modes=["eager"])
@pytest.mark.parametrize("form", ["double_exp", "log"])
def test_a_decay_near_1_is_not_rounded(eager, form):
    case = make_case((1, 8192, 1, 8, 8), 1, d=np.exp(-1e-5), decay=form)
    case.inputs["b"] *= 1e-4  # so that the state lasts
    TEST.check(eager, "float32", case)


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
def test_a_forced_kernel_that_does_not_fit_raises(eager, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    with pytest.raises(eager.kernel_error(ValueError), match="asks for the chunked kernel"):
        run(eager, make_case((1, 20, 1, 600, 9)), "bfloat16")


@each_dtype
def test_a_state_is_value_by_key(eager, dtype):
    zeros, r = np.zeros((1, 1, 1, 2), DTYPES[dtype]), np.array([[[[0, 1]]]], DTYPES[dtype])
    state = np.array([[[[0, 1], [0, 0]]]], "float32")
    y, _ = eager.call(OP, r, zeros, zeros, zeros, zeros, zeros, state, decay="log")
    assert y.ravel().tolist() == [1, 0]


@each_dtype
def test_the_token_after_a_chunk_is_computed(eager, dtype):
    zeros = np.zeros((1, 17, 1, 64), DTYPES[dtype])
    first = zeros.copy()
    first[..., 0] = 1
    y, _ = eager.call(OP, first, zeros, first, first, zeros, zeros, decay="log")
    assert y[0, :, 0, 0].tolist() == list(range(1, 18))


@each_dtype
@pytest.mark.parametrize("name", list("rwkvab"))
@pytest.mark.parametrize("value", [0.25, np.nan, np.inf])
def test_no_output_depends_on_a_later_token(eager, name, value, dtype):
    case = make_case((1, 30, 1, 64, 64), decay="logit")
    (before, _), _ = run(eager, case, dtype)
    case.inputs[name][:, 21:] = value
    (after, _), _ = run(eager, case, dtype)
    # A value that is not finite sends its chunk to a branch that rounds differently.
    assert_close(after[:, :21], before[:, :21], 0 if np.isfinite(value) else TOLERANCES[dtype])


@each_dtype
def test_a_packed_batch_equals_its_sequences_alone(eager, dtype):
    bounds = [0, 5, 5, 37, 54]
    case = make_case((1, 54, 2, 64, 64), 4, cu_seqlens=bounds)
    seeds = [case.inputs["v"].astype(DTYPES[dtype]), case.inputs["initial_state"].astype("float32")]
    (y, state), grads = run(eager, case, dtype, seeds)
    for row in (0, 2, 3):
        steps, rows = np.s_[:, bounds[row] : bounds[row + 1]], np.s_[row : row + 1]
        part = dict.fromkeys("rwkvab", steps) | {"initial_state": rows}
        alone = replace(case, inputs={name: case.inputs[name][at] for name, at in part.items()})
        outputs, own_grads = run(eager, alone, dtype, [seeds[0][steps], seeds[1][rows]])
        np.testing.assert_array_equal(y[steps], outputs[0])
        np.testing.assert_array_equal(state[rows], outputs[1])
        for name, at in part.items():
            np.testing.assert_array_equal(grads[name][at], own_grads[name])


@each_dtype
@pytest.mark.parametrize("bounds", [[0, 1, 6], [1, 2, 3], [0, 4, 3], [0, -(2**40), 3]])
def test_bad_bounds_raise_or_give_nan(eager, bounds, dtype, monkeypatch):
    case = make_case((1, 3, 1, 64, 64), 2, cu_seqlens=bounds)
    if eager.device == "gpu":
        outputs, grads = run(eager, case, dtype, [case.inputs["v"].astype(DTYPES[dtype])])
        assert all(np.isnan(x).all() for x in (*outputs, *grads.values()))
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"{OP}: cu_seqlens must"):
        run(eager, case, dtype)


def test_a_half_state_is_widened(eager):
    if not eager.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot cast")
    inputs = TEST.rounded(make_case((1, 3, 1, 8, 8), 1), "float16")
    state = inputs.pop("initial_state").astype("float16")
    results = [eager.call(OP, **inputs, initial_state=x) for x in (state, state.astype("float32"))]
    for narrow, wide in zip(*results, strict=True):
        np.testing.assert_array_equal(narrow, wide)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": zeros(2, 3, 1, 5)}, ValueError, r"k must be .* key_dim = 4 \(from r\)"),
        ({"v": zeros(2, 3, 6)}, ValueError, r"v must be \[batch_size, seq_len, num_heads, value_d"),
        ({"a": zeros(2, 3, 1, 4, dtype="float16")}, TypeError, "a must be float32 like r"),
        (
            {"initial_state": zeros(2, 1, 4, 4)},
            ValueError,
            r"initial_state must be .* value_dim = 6",
        ),
        (
            {"initial_state": zeros(2, 1, 6, 4, dtype="float64")},
            TypeError,
            "initial_state must be float32",
        ),
        ({"mask": zeros(2, 3, 1)}, ValueError, r"mask must be \[batch_size, seq_len\] or"),
        ({"cu_seqlens": zeros(3)}, TypeError, "cu_seqlens must be int32 or int64"),
        (
            {"decay": "exp"},
            ValueError,
            "decay must be 'double_exp', 'log' or 'logit', but is 'exp'",
        ),
        ({"b": None}, TypeError, "b must be a .* (tensor|array), but is None"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **{**TEST.rounded(make_case((2, 3, 1, 4, 6)), "float32"), **change})


@pytest.mark.runners(devices=["gpu"])
def test_the_gpus_limits_are_named(eager):
    with pytest.raises(
        eager.kernel_error(TypeError), match="r must be float32, float16 or bfloat16 on the GPU"
    ):
        run(eager, make_case((1, 2, 1, 4, 4)), "float64")
    with pytest.raises(ValueError, match="r must have key_dim <= 2048 on the GPU, but has 2049"):
        run(eager, make_case((1, 2, 1, 2049, 4)), "float32")


@kernels_in_paddle_and_torch
def test_there_is_no_second_derivative(eager):
    inputs = TEST.rounded(make_case((1, 3, 1, 4, 4)), "float32")
    tensors = eager.tensors(inputs, ["k"])
    y, _ = eager.F.generalized_delta_rule(**tensors)
    seed = eager.tensor(inputs["v"], requires_grad=True)
    grads = eager.gradients([y], [tensors["k"]], [seed], create_graph=True)
    with pytest.raises((RuntimeError, ValueError), match="has no second derivative"):
        eager.gradients(list(grads), [tensors["k"]], [eager.tensor(inputs["k"])])


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_the_scale_must_be_finite(eager, scale):
    with pytest.raises(ValueError, match="generalized_delta_rule: scale must be finite"):
        eager.call("generalized_delta_rule", *np.ones((6, 1, 2, 1, 4), "float32"), scale=scale)
