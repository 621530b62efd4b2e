"""gated_delta_rule. On the GPU, keys of up to 256 in multiples of 8 take the chunked kernels."""

from dataclasses import replace

import gated_delta_cases
import numpy as np
import pytest
from gated_delta_cases import FUSED, TOKENS, make_case
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, OpTest, assert_close
from reference import gated_delta
from runners import kernels_in_paddle_and_torch, kernels_only

OP = "gated_delta_rule"
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
each_rule = pytest.mark.parametrize("per_channel", [False, True], ids=["per_head", "per_channel"])


class TestGatedDeltaRule(OpTest):
    op = OP
    reference = staticmethod(gated_delta.gated_delta_rule)
    random_case = staticmethod(gated_delta_cases.random_case)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple("qkv")
    states = ("initial_state", 1)
    cases = {
        "bare": make_case((2, 19, 2, 2, 64, 64), with_state=False, output_final_state=False),
        "packed": replace(
            make_case((1, 40, 2, 4, 16, 24), cu_seqlens=[0, 3, 3, 36, 40], **FUSED),
            dtypes={"A_log": "state", "dt_bias": "state"},
        ),
        "masked_per_channel": replace(
            make_case(
                (2, 18, 1, 2, 32, 8),
                per_channel=True,
                mask=np.arange(36).reshape(2, 18) % 3,
                scale=0.25,
                lower_bound=-5.0,
                allow_neg_eigval=True,
                state_v_first=True,
                **FUSED,
            ),
            unused=(1,),
        ),
    }


TEST = TestGatedDeltaRule()


def run(runner, case, dtype, seeds=()):
    """The outputs, and with `seeds` the gradients too."""
    inputs = TEST.rounded(case, dtype)
    wrt = [name for name in inputs if name not in ("mask", "cu_seqlens") and len(seeds)]
    return runner.run(lambda **x: TEST.call(runner.F, **x, **case.attrs), inputs, wrt, seeds)


@each_rule
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.thorough(mode="fallback")
def test_the_rounding_of_a_decay_near_one_does_not_compound(eager, per_channel):
    case = make_case((1, 8200, 1, 1, 16, 8), per_channel, log_decay=-1e-5)
    case.inputs["beta"] *= 1e-3  # so that the first state lasts to the end
    TEST.check(eager, "float32", case)


@each_dtype
@each_rule
@pytest.mark.parametrize("log_decay", [0, -5, -np.inf, [0, -5, -30], [0, 0, 0, -np.inf]], ids=str)
def test_every_decay_is_right(eager, log_decay, per_channel, dtype):
    case = make_case((1, 70, 1, 2, 64, 64), per_channel, log_decay=log_decay)
    TEST.check(eager, dtype, case)


@each_rule
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # such gradients underflow in float16
def test_a_steep_decay_keeps_its_small_gradients(eager, per_channel, dtype):
    TEST.check(eager, dtype, make_case((1, 70, 1, 2, 64, 64), per_channel, log_decay=-30))


@each_dtype
@each_rule
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_the_gate_of_a_fresh_model(eager, lower_bound, per_channel, dtype):
    """Its rates reach 16, and its log decays -20."""
    case = make_case((1, 70, 2, 4, 64, 64), per_channel, lower_bound=lower_bound, **FUSED)
    case.inputs["A_log"] = np.log([0.05, 1, 4, 16])
    case.inputs["dt_bias"][:] = 1
    case.dtypes = dict.fromkeys(["g", "A_log", "dt_bias"], "state")
    TEST.check(eager, dtype, case)


@each_rule
def test_a_large_state_beside_float16_tokens(eager, per_channel):
    """The state is beyond float16's range, and y is not."""
    case = make_case((1, 70, 1, 2, 64, 64), per_channel, log_decay=-0.01)
    case.inputs["initial_state"] *= 1e5
    case.inputs["q"] *= 1e-3
    case.dtypes = dict.fromkeys(["g", "beta"], "state")
    # q's own gradient is as large as the state.
    TEST.check(eager, "float16", replace(case, unused=(1,), wrt=slice(1, None)))


@each_dtype
@each_rule
@pytest.mark.parametrize(("key_dim", "value_dim"), [(64, 72), (128, 56), (256, 136)])
@pytest.mark.parametrize("chunks", ["", "1", "3"])
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
def test_segments(eager, chunks, key_dim, value_dim, per_channel, dtype, monkeypatch):
    if (key_dim, per_channel, dtype) != (256, True, "float32"):  # which fits no shared memory
        monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", chunks)
    case = make_case(
        (1, 600, 2, 4, key_dim, value_dim),
        per_channel,
        mask=np.arange(600)[None] % 11,
        cu_seqlens=[0, 20, 20, 481, 600],
        use_qk_l2norm_in_kernel=True,
    )
    case.inputs["g"] /= 50  # so that a state lasts for several segments
    case.inputs["g"][0, [5, 70, 71, 250], 0] = np.reshape(
        [-50, -np.inf, -20, -1e30], (4, *[1] * per_channel)
    )
    case.dtypes = {"g": "state"}
    TEST.check(eager, dtype, case)


@each_rule
@pytest.mark.runners(modes=["eager", "jit", "side_stream", "cuda_graph"], devices=["gpu"])
def test_the_summaries_own_stream_works_in_every_host(runner, per_channel, monkeypatch):
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", "1")
    case = make_case((2, 250, 1, 2, 128, 128), per_channel, use_qk_l2norm_in_kernel=True)
    case.inputs["g"] /= 50
    TEST.check(runner, "bfloat16", case)


@each_rule
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("g_dtype", [None, "state"])
@pytest.mark.parametrize("shared_kib", ["99", "163", ""])
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
def test_a_full_gpu_with_less_shared_memory(
    eager, shared_kib, g_dtype, per_channel, dtype, monkeypatch
):
    """With this many heads a block takes two slices of the state, and several chunks' gradients."""
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SHARED_KIB", shared_kib)
    case = make_case((1, 270, 28, 56, 128, 136), per_channel, use_qk_l2norm_in_kernel=True)
    TEST.check(eager, dtype, replace(case, dtypes={"g": g_dtype or dtype}))


@each_dtype
@each_rule
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 4099, 1, 2, 64, 64),
        (1, 2500, 1, 2, 128, 128),
        (1, 2500, 1, 1, 200, 256),
        (1, 2450, 2, 2, 64, 264),
        (2, 20, 1, 2, 600, 9),
    ],
    ids=str,
)
def test_long_sequences_and_large_heads(eager, shape, per_channel, dtype):
    case = make_case(shape, per_channel)
    case.inputs["g"] /= 50
    TEST.check(eager, dtype, case)


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
def test_a_forced_kernel_that_does_not_fit_raises(eager, monkeypatch):
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    with pytest.raises(eager.kernel_error(ValueError), match="asks for the chunked kernel"):
        run(eager, make_case((1, 20, 1, 1, 600, 9)), "bfloat16")


@pytest.mark.parametrize("state_v_first", [False, True])
def test_the_order_of_a_states_axes(eager, state_v_first):
    zeros, q = np.zeros((1, 1, 1, 2), "float32"), np.array([[[[1, 0]]]], "float32")
    state = np.array([[[[0, 1], [2, 0]]]], "float32")
    y, _ = eager.call(
        OP, q, zeros, zeros, zeros, q[..., 1], 1.0, state, state_v_first=state_v_first
    )
    assert y.ravel().tolist() == ([0, 2] if state_v_first else [0, 1])


@each_rule
@pytest.mark.runners(devices=["cpu"])
def test_it_is_a_case_of_the_generalized_delta_rule(eager, per_channel):
    case = make_case((2, 40, 3, 3, 16, 24), per_channel, scale=0.3, state_v_first=True)
    q, k, v, g, beta, state = case.inputs.values()
    g, written = g if per_channel else g[..., None] + 0 * k, beta[..., None] * k
    tokens = q, g, written, v, -k * np.exp(g), written
    expected = eager.call("generalized_delta_rule", *tokens, state, decay="log", scale=0.3)
    for actual, wanted in zip(run(eager, case, "float64")[0], expected, strict=True):
        assert_close(actual, wanted, TOLERANCES["float64"])


@each_dtype
@each_rule
@pytest.mark.parametrize("name", TOKENS)
@pytest.mark.parametrize("value", [-0.25, np.nan, np.inf])
def test_no_output_depends_on_a_later_token(eager, name, value, per_channel, dtype):
    case = make_case((1, 30, 1, 1, 64, 64), per_channel, use_qk_l2norm_in_kernel=True)
    (before, _), _ = run(eager, case, dtype)
    case.inputs[name][:, 21:] = value
    (after, _), _ = run(eager, case, dtype)
    # A value that is not finite may send its chunk to a branch that rounds differently.
    assert_close(after[:, :21], before[:, :21], 0 if np.isfinite(value) else TOLERANCES[dtype])
    assert np.isfinite(value) or not np.isfinite(after[:, 21:]).any()


@each_rule
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.runners(hosts=["torch"], modes=["eager"])
def test_tensors_that_repeat_along_an_axis(eager, axis, per_channel):
    """The gradient of a mean over the tokens, for one, has a stride of 0."""
    torch = pytest.importorskip("torch")
    inputs = TEST.rounded(make_case((2, 130, 2, 4, 64, 64), per_channel, False), "bfloat16")
    tensors = [eager.tensor(inputs[name]) for name in (*TOKENS, "v")]
    repeated = [x.narrow(axis, 0, 1).expand_as(x) for x in tensors]
    results = []
    for *leaves, seed in (repeated, [x.contiguous() for x in repeated]):
        y, _ = eager.F.gated_delta_rule(*[x.requires_grad_() for x in leaves])
        results.append([y, *torch.autograd.grad(y, leaves, seed)])
    assert all(map(torch.equal, *results))


@each_rule
@pytest.mark.parametrize("seq_len", [1, 64, 300, 512])
@pytest.mark.runners(hosts=["torch"], modes=["eager"])
def test_what_is_saved_is_finite_and_may_come_back_in_another_layout(eager, seq_len, per_channel):
    torch = pytest.importorskip("torch")
    case = make_case((2, seq_len, 1, 2, 64, 72), per_channel)
    seeds = [case.inputs["v"].astype(DTYPES["bfloat16"])]

    def spread(x):
        assert x.isfinite().all()
        return torch.stack([x, x], -1)[..., 0]

    _, expected = run(eager, case, "bfloat16", seeds)
    with torch.autograd.graph.saved_tensors_hooks(spread, lambda x: x):
        _, grads = run(eager, case, "bfloat16", seeds)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(grads[name], wanted, name)


@each_dtype
@each_rule
@pytest.mark.parametrize("scale", [0.0, -0.3, 3.0])
def test_any_scale(eager, scale, per_channel, dtype):
    TEST.check(eager, dtype, make_case((1, 70, 1, 2, 32, 32), per_channel, scale=scale))


@each_dtype
@each_rule
def test_a_packed_batch_equals_its_sequences_alone(eager, per_channel, dtype):
    bounds = [0, 19, 19, 91, 108, 114]  # alone, fewer than 16 tokens take another backward kernel
    case = make_case((1, 114, 1, 2, 64, 64), per_channel, cu_seqlens=bounds)
    seeds = [case.inputs["v"].astype(DTYPES[dtype]), case.inputs["initial_state"].astype("float32")]
    case.inputs["k"][:, 108:] = np.nan  # which must stay in its own sequence
    (y, state), grads = run(eager, case, dtype, seeds)
    tolerance = TOLERANCES[dtype] if eager.mode == "fallback" else 0  # whose chunks differ
    for row in (0, 2, 3):
        steps, rows = np.s_[:, bounds[row] : bounds[row + 1]], np.s_[row : row + 1]
        part = dict.fromkeys(TOKENS, steps) | {"initial_state": rows}
        alone = replace(case, inputs={name: case.inputs[name][at] for name, at in part.items()})
        outputs, own_grads = run(eager, alone, dtype, [seeds[0][steps], seeds[1][rows]])
        assert_close(y[steps], outputs[0], tolerance)
        assert_close(state[rows], outputs[1], tolerance)
        for name, at in part.items():
            assert_close(grads[name][at], own_grads[name], tolerance, name)
    np.testing.assert_array_equal(state[1], seeds[1][1])


@each_dtype
@pytest.mark.parametrize("bounds", [[0, 1, 6], [1, 2, 3], [0, 4, 3], [0, -(2**40), 3]])
def test_bad_bounds_raise_or_give_nan(eager, bounds, dtype, monkeypatch):
    case = make_case((1, 3, 1, 2, 64, 64), cu_seqlens=bounds, **FUSED)
    if eager.device == "gpu":
        outputs, grads = run(eager, case, dtype, [case.inputs["v"].astype(DTYPES[dtype])])
        assert all(np.isnan(x).all() for x in (*outputs, *grads.values()))
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"{OP}: cu_seqlens must"):
        run(eager, case, dtype)


@kernels_only
def test_the_arguments_that_are_ignored(eager):
    inputs = TEST.rounded(make_case((1, 3, 1, 1, 8, 8), cu_seqlens=[0, 1, 3]), "float32")
    tuning = {"chunk_size": 32, "safe_gate": True, "disable_recompute": True}
    tuning |= dict.fromkeys(["cu_seqlens_cpu", "chunk_indices"], inputs["cu_seqlens"])
    unused_gate = {"A_log": np.ones(1), "dt_bias": np.ones(1), "lower_bound": -5.0}
    plain, full = (
        eager.call(OP, **inputs, **extra, output_final_state=True)
        for extra in ({}, tuning | unused_gate)
    )
    for actual, expected in zip(full, plain, strict=True):
        np.testing.assert_array_equal(actual, expected)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


GATE = {"use_gate_in_kernel": True}


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": zeros(2, 3, 4, 5)}, ValueError, r"k must be .* num_key_heads = 2 \(from q\)"),
        ({"v": zeros(2, 3, 6)}, ValueError, r"v must be \[batch_size, seq_len, num_heads, value_d"),
        ({"g": zeros(2, 3, 4, 6)}, ValueError, r"g must be .* key_dim = 5 \(from q\)"),
        ({"beta": zeros(2, 3, 2)}, ValueError, "beta must be .* num_heads = 4"),
        (
            dict.fromkeys("qk", zeros(2, 3, 3, 5)),
            ValueError,
            "v must have a positive multiple of num_key_heads = 3 as num_heads, but has 4",
        ),
        ({"v": zeros(2, 3, 4, 6, dtype="float16")}, TypeError, "v must be float32 like q"),
        ({"g": zeros(2, 3, 4, dtype="float16")}, TypeError, "g must be float32 like q"),
        ({"beta": None}, TypeError, "beta must be a .* (tensor|array), but is None"),
        (
            {"initial_state": zeros(2, 4, 5, 5)},
            ValueError,
            "initial_state must be .* value_dim = 6",
        ),
        (
            {"state_v_first": True},
            ValueError,
            r"initial_state must be .*, value_dim, key_dim\] with",
        ),
        (
            {"initial_state": zeros(2, 4, 5, 6, dtype="float64")},
            TypeError,
            "initial_state must be float32",
        ),
        ({"mask": zeros(2, 3, 1)}, ValueError, r"mask must be \[batch_size, seq_len\], but"),
        ({"cu_seqlens": zeros(3)}, TypeError, "cu_seqlens must be int32 or int64"),
        ({**GATE, "A_log": zeros(4, 1)}, ValueError, r"A_log must be \[num_heads\], but"),
        ({**GATE, "A_log": zeros(4, dtype="int32")}, TypeError, "A_log must be float16, bfloat16"),
        ({**GATE, "dt_bias": zeros(4, 5)}, ValueError, r"dt_bias must be \[num_heads\], but"),
        (
            {**GATE, "g": zeros(2, 3, 4, 5), "dt_bias": zeros(4)},
            ValueError,
            r"dt_bias must be .* num_heads \* key_dim = 20",
        ),
        ({**GATE, "lower_bound": 5}, ValueError, "lower_bound must be negative and finite"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval needs use_beta_sigmoid_in_k"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **{**TEST.rounded(make_case((2, 3, 2, 4, 5, 6)), "float32"), **change})


def test_one_initial_state_does_not_serve_several_sequences(eager):
    case = make_case((2, 3, 1, 1, 4, 4))
    case.inputs["initial_state"] = case.inputs["initial_state"][:1]
    with pytest.raises(ValueError, match=f"{OP}: initial_state must be .* batch_size = 2"):
        run(eager, case, "float32")


@pytest.mark.runners(devices=["gpu"])
def test_the_gpus_limits_are_named(eager):
    with pytest.raises(
        eager.kernel_error(TypeError), match="q must be float32, float16 or bfloat16 on the GPU"
    ):
        run(eager, make_case((1, 2, 1, 1, 4, 4)), "float64")
    with pytest.raises(ValueError, match="q must have key_dim <= 2048 on the GPU, but has 2049"):
        run(eager, make_case((1, 2, 1, 1, 2049, 4)), "float32")


@kernels_in_paddle_and_torch
def test_there_is_no_second_derivative(eager):
    inputs = TEST.rounded(make_case((1, 3, 1, 1, 4, 4)), "float32")
    tensors = eager.tensors(inputs, ["k"])
    y, _ = eager.F.gated_delta_rule(**tensors)
    seed = eager.tensor(inputs["v"], requires_grad=True)
    grads = eager.gradients([y], [tensors["k"]], [seed], create_graph=True)
    with pytest.raises((RuntimeError, ValueError), match="has no second derivative"):
        eager.gradients(list(grads), [tensors["k"]], [eager.tensor(inputs["k"])])
