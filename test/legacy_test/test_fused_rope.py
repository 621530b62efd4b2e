import functools
import math

import ml_dtypes
import numpy as np
import pytest
from op_test import DTYPES, TOLERANCES, Case, OpTest, assert_close, normal, widened
from reference import rope
from rope_options import STYLES, random_options, random_sizes
from runners import kernels_in_paddle_and_torch

C, S = math.cos(1), math.sin(1)
HALF = {"style": "half"}


def heads(batch_size=2, seq_len=5, head_dim=32):
    return {
        "q": normal(batch_size, seq_len, 3, head_dim),
        "k": normal(batch_size, seq_len, 2, head_dim),
    }


def norms(head_dim=32):
    return {"q_norm": normal(head_dim), "k_norm": normal(head_dim)}


class TestFusedRope(OpTest):
    op = "fused_rope"
    reference = staticmethod(rope.fused_rope)
    cases = {
        "q_alone": Case({"q": normal(2, 5, 3, 16)}, {"style": "interleaved", "offset": 7}),
        "partial": Case(heads(head_dim=10), {**HALF, "rotary_dim": 6, "base": 500, "scale": 1.25}),
        "norms": Case({**heads(seq_len=40), **norms()}, HALF, dtypes={"q_norm": "float32"}),
        "k_norm_alone": Case({**heads(head_dim=6), "k_norm": normal(6)}, {**HALF, "norm_eps": 0.1}),
        "q_unused": Case({**heads(), **norms()}, HALF, unused=(0,)),
        "numpy_frequencies": Case(
            heads(head_dim=288), {**HALF, "inv_freq": normal(144) ** 2, "offset": 2**17}
        ),
        "packed": Case(
            {
                **heads(1, 9),
                "cu_seqlens": np.array([0, 0, 4, 4, 9], np.int32),
                "offset": np.array([5, 6, 7, 8]),
                "inv_freq": normal(8),
            },
            {"style": "interleaved"},
            dtypes={"inv_freq": "float32"},
        ),
        "mrope": Case(
            {**heads(), "position_ids": np.arange(30).reshape(3, 2, 5) ** 2},
            {**HALF, "mrope_sections": [4, 6, 6]},
        ),
    }

    @staticmethod
    def random_case(random):
        sizes = random_sizes(random)
        case = random_options(random, *sizes)
        for name in "qk" if "k_norm" in case.inputs or random.random() < 0.7 else "q":
            count = random.choice([1, 2, 5, 9])
            case.inputs[name] = normal(*sizes[:2], count, sizes[2], random=random)
        case.unused = (int(random.integers(4)),) if "k" in case.inputs else ()
        return case


@pytest.mark.runners(modes=["eager"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("head_dim", [8, 16, 80, 256])
def test_more_than_half_a_wave(eager, dtype, head_dim):
    """From 2^19 to 2^20 elements, the small kernel takes wide vectors if the heads allow."""
    seq_len = 2**19 // (3 * 5 * head_dim) + 1
    inputs = heads(3, seq_len, head_dim)
    ids = np.arange(3 * seq_len).reshape(3, -1) % 1000
    for given in ({}, {"position_ids": ids, "offset": np.array([5, 0, 70])}):
        TestFusedRope().check(eager, dtype, Case({**inputs, **given}, {**HALF, "scale": 1.25}))


def unit_heads(seq_len, count=1, dtype=np.float32):
    return np.tile(np.array([1, 0], dtype), (1, seq_len, count, 1))


@pytest.mark.parametrize("style", STYLES)
def test_every_head_turns_when_the_counts_differ(eager, style):
    q, k = eager.call("fused_rope", unit_heads(1, 2), unit_heads(1), style=style, offset=1)
    np.testing.assert_allclose([*q[0, 0], *k[0, 0]], [[C, S]] * 3, rtol=1e-6)


def test_a_view_of_the_last_channels(eager):
    x = np.array([9, 9, 1, 0], np.float32).reshape(1, 1, 1, 4)[..., 2:]
    q, _ = eager.call("fused_rope", x, offset=1, **HALF)
    np.testing.assert_allclose(q.ravel(), [C, S], rtol=1e-6)


def test_positions_are_not_rounded_to_bfloat16(eager):
    q, _ = eager.call("fused_rope", unit_heads(1, dtype=ml_dtypes.bfloat16), offset=257, **HALF)
    assert float(q.flat[0]) == pytest.approx(0.819, abs=3e-3)


@pytest.mark.parametrize("given", [{}, {"inv_freq": (1e4 ** -np.linspace(0.01, 1, 64)).tolist()}])
def test_float32_is_exact_at_a_million_tokens(runner, given):
    q = normal(1, 3, 2, 128).astype(np.float32)
    op, options = runner.F.fused_rope, {**HALF, "offset": 2**20, **given}
    (actual, _), _ = runner.run(lambda q: op(q, **options), {"q": q}, ["q"], [q, None])
    assert_close(actual, rope.fused_rope(q.astype(np.float64), **options)[0][0], 1e-6)


def test_packed_sequences_start_afresh(eager):
    q, _ = eager.call("fused_rope", unit_heads(3), cu_seqlens=np.array([0, 1, 3]), **HALF)
    np.testing.assert_allclose(q[0, :, 0], [[1, 0], [1, 0], [C, S]], rtol=1e-6)


@pytest.mark.parametrize("head_dim", [2, 16])
@pytest.mark.parametrize("bounds", [[0, 1, 6], [1, 2, 3], [0, 2, 1, 3], [0, -5, 3], [0, 2, -1]])
def test_bad_bounds_raise_or_give_nan(eager, bounds, head_dim, monkeypatch):
    arguments = {"q": np.ones((1, 3, 1, head_dim), np.float32), "cu_seqlens": np.array(bounds)}
    if eager.device == "gpu":
        assert np.isnan(eager.call("fused_rope", **arguments, **HALF)[0]).any()
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match="fused_rope: cu_seqlens must"):
        eager.call("fused_rope", **arguments, **HALF)


@pytest.mark.parametrize("op", ["fused_rope", "fused_qkv_rope"])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("seq_len", "head_dim"), [(9, 6), (9, 16), (1100, 128)])
def test_padding_gives_zeros_and_no_gradient(eager, seq_len, head_dim, normed, op):
    """On the GPU each size has its own kernel."""
    end, attrs = seq_len * 2 // 3, {**HALF, "norm_eps": 0.0}
    shapes = {"q": (5, head_dim), "k": (3, head_dim)}
    if op == "fused_qkv_rope":
        shapes, attrs = {"qkv": (11 * head_dim,)}, {**attrs, "num_heads": 5, "num_kv_heads": 3}
    tokens = {name: normal(1, seq_len, *shape).astype("float32") for name, shape in shapes.items()}
    weights = {name: normal(head_dim).astype("float32") for name in ("q_norm", "k_norm") * normed}
    others = {**weights, "cu_seqlens": np.array([0, 2, end])}
    real = {name: x[:, :end] for name, x in tokens.items()}
    expected, backward = getattr(rope, op)(**widened(real | others), **attrs)
    seeds = [normal(1, seq_len, *y.shape[2:]).astype("float32") for y in expected]
    expected_grads = backward(*[seed[:, :end].astype(float) for seed in seeds])
    for x in (*tokens.values(), *seeds):
        x[:, end:] = np.nan
    call = functools.partial(getattr(eager.F, op), **attrs)
    outputs, grads = eager.run(call, tokens | others, [*tokens, *weights], seeds)
    pairs = [(grads[name], expected_grads[name]) for name in tokens]
    for actual, wanted in (*zip(outputs, expected, strict=True), *pairs):
        assert_close(actual[:, :end], wanted, TOLERANCES["float32"])
        assert not actual[:, end:].any()
    for name in weights:
        assert_close(grads[name], expected_grads[name], TOLERANCES["float32"])


def test_offsets_as_a_list_or_a_scalar_tensor(eager):
    q = normal(2, 3, 1, 8).astype(np.float32)
    for offset in ([4, 9], (4,), np.array(4), np.int32(4)):
        expected = rope.fused_rope(q.astype(np.float64), offset=offset, **HALF)[0][0]
        assert_close(eager.call("fused_rope", q, offset=offset, **HALF)[0], expected, 1e-5)


def test_no_frequencies_turn_nothing(eager):
    q = normal(2, 3, 1, 8).astype(np.float32)
    for options in ({"rotary_dim": 0}, {"inv_freq": []}):
        np.testing.assert_array_equal(eager.call("fused_rope", q, **options, **HALF)[0], q)


@pytest.mark.parametrize("head_dim", [6, 32])
def test_nan_stays_in_its_head(eager, head_dim):
    q, weight = np.ones((2, 3, 4, head_dim), np.float32), np.ones(head_dim, np.float32)
    q[1, 1, 2, 0] = np.nan
    spoiled = np.isnan(eager.call("fused_rope", q, q_norm=weight, **HALF)[0]).any(-1)
    assert np.argwhere(spoiled).tolist() == [[1, 1, 2]]


@pytest.mark.parametrize("head_dim", [2, 16])
def test_a_batch_beyond_the_grid_limit(eager, head_dim):
    q = normal(70_000, 2, 1, head_dim).astype(np.float32)
    whole, alone = (eager.call("fused_rope", x, **HALF)[0] for x in (q, q[-1:].copy()))
    np.testing.assert_array_equal(whole[-1:], alone)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": zeros(2, 3, 1, 6)}, ValueError, r"k must be .*head_dim = 8 \(from q\), but has 6"),
        ({"k": zeros(2, 3, 8)}, ValueError, r"k must be \[batch_size, seq_len, num_kv_heads, "),
        ({"k": zeros(2, 3, 1, 8, dtype="float16")}, TypeError, "k must be float32 like q, but is"),
        ({"q": zeros(2, 3, 1, 8, dtype="int32")}, TypeError, "q must be float16, .* but is int32"),
        ({"q": zeros(2, 3, 1, 7)}, ValueError, "head_dim .* must be even, but is 7"),
        ({"q": None}, TypeError, "q must be a .* (tensor|array), but is None"),
        ({"k": [1.0]}, TypeError, "k must be a .* (tensor|array), but is of type list"),
        ({"style": "neox"}, ValueError, "style must be 'half' or 'interleaved', but is 'neox'"),
        ({"style": True}, TypeError, "style must be a str, but is of type bool"),
        ({"base": 0}, ValueError, "base must be positive and finite, but is 0"),
        ({"base": "1e4"}, TypeError, "base must be a number"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"norm_eps": -1}, ValueError, "norm_eps must be at least 0"),
        ({"rotary_dim": 10}, ValueError, "rotary_dim .* at most head_dim = 8, but is 10"),
        ({"rotary_dim": -1}, ValueError, "rotary_dim must be None or at least 0"),
        ({"rotary_dim": 4.0}, TypeError, "rotary_dim must be an int"),
        ({"rotary_dim": 4, "inv_freq": [1]}, ValueError, "inv_freq must have .* 2 values, but has"),
        ({"rotary_dim": 4, "inv_freq": []}, ValueError, "inv_freq must have"),
        ({"inv_freq": [math.inf]}, ValueError, "inv_freq must be finite"),
        ({"offset": 1.5}, TypeError, "offset must be an int, a list of ints or a tensor"),
        ({"offset": 2**63}, ValueError, "offset must fit in 64 bits"),
        ({"position_ids": zeros(2, 3)}, TypeError, "position_ids must be int32 or int64"),
        ({"mrope_sections": [2, 2]}, ValueError, "position_ids must be given with mrope_sections"),
        (
            {"mrope_sections": [2, 3], "position_ids": zeros(2, 2, 3, dtype="int64")},
            ValueError,
            "mrope_sections must add up to rotary_dim / 2 = 4, but add up to 5",
        ),
        ({"q_norm": zeros(4)}, ValueError, r"q_norm must be \[head_dim\] with head_dim = 8"),
        ({"k_norm": zeros(8)}, ValueError, "k must be given with k_norm"),
    ],
)
def test_bad_arguments(runner, arguments, error, message):
    with pytest.raises(error, match=f"^fused_rope: {message}"):
        runner.call("fused_rope", **{"q": zeros(2, 3, 1, 8), **HALF, **arguments})


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": zeros(1, 3, 1, 8)}, r"k must be .* batch_size = 2 \(from q\), but has 1"),
        ({"cu_seqlens": np.array([0, 3])}, "q must have batch_size = 1 with cu_seqlens, but has 2"),
        ({"offset": np.array([1, 2, 3])}, "offsets must be .* but has 3"),
    ],
)
def test_sizes_that_a_static_program_learns_when_it_runs(runner, arguments, message):
    with pytest.raises(ValueError, match=f"fused_rope: {message}"):
        runner.call("fused_rope", zeros(2, 3, 1, 8), **HALF, **arguments)


@pytest.mark.parametrize("names", ["q", "qk"])
@kernels_in_paddle_and_torch
def test_second_derivatives(eager, names):
    """The gradient is linear in the output's, so its own gradient is the op again."""
    inputs = {name: x for name, x in heads().items() if name in names}
    tensors, seeds = eager.tensors(inputs, names), eager.tensors(inputs, names)
    outputs = eager.F.fused_rope(**tensors, offset=3, **HALF)[: len(names)]
    sources, seeds = list(tensors.values()), list(seeds.values())
    grads = eager.gradients(list(outputs), sources, seeds, create_graph=True)
    direction = normal(*inputs[names[-1]].shape)
    second = eager.gradients([grads[-1]], [seeds[-1]], [eager.tensor(direction)])
    assert_close(eager.array(second[0]), rope.fused_rope(direction, offset=3, **HALF)[0][0], 1e-9)


@kernels_in_paddle_and_torch
def test_a_norm_has_no_second_derivative(eager):
    q, weight, seed = (
        eager.tensor(x, True) for x in (normal(1, 2, 1, 8), normal(8), normal(1, 2, 1, 8))
    )
    output, _ = eager.F.fused_rope(q, q_norm=weight, **HALF)
    (grad,) = eager.gradients([output], [q], [seed], create_graph=True)
    with pytest.raises((RuntimeError, ValueError), match="has no second derivative"):
        eager.gradients([grad], [q], [eager.tensor(normal(1, 2, 1, 8))])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounded_frequencies_are_refused(eager, dtype):
    q, inv_freq = np.ones((1, 2, 1, 8), "float32"), np.ones(4, DTYPES[dtype])
    for given in (eager.tensor(inv_freq), inv_freq):
        with pytest.raises(TypeError, match=f"inv_freq must be float32 .* is {dtype}, whose round"):
            eager.F.fused_rope(eager.tensor(q), style="half", inv_freq=given, offset=6000)


@pytest.mark.runners(
    hosts=["paddle", "torch", "jax"], modes=["eager", "static", "compile"], devices=["cpu"]
)
@pytest.mark.filterwarnings("ignore:.*needs a gradient")
@pytest.mark.parametrize("name", ["inv_freq", "sin"])
def test_frequencies_and_tables_get_their_gradients(runner, name):
    op = "fused_rope" if name == "inv_freq" else "fused_rotary_position_embedding"
    options = {"style": "half", "offset": 3} if name == "inv_freq" else {}
    others = (
        {"inv_freq": normal(4)}
        if name == "inv_freq"
        else {"sin": normal(5, 8), "cos": normal(5, 8)}
    )
    inputs, seed = {"q": normal(2, 5, 3, 8), **others}, normal(2, 5, 3, 8)
    function = getattr(runner.F, op)
    _, grads = runner.run(lambda **x: function(**x, **options)[:1], inputs, ["q", name], [seed])
    for key, grad in grads.items():
        step = 1e-6 * normal(*grad.shape)
        ends = [{**inputs, key: inputs[key] + each} for each in (step, -step)]
        after, before = (getattr(rope, op)(**each, **options)[0][0] for each in ends)
        assert np.vdot(grad, step) == pytest.approx(np.vdot(after - before, seed) / 2, rel=1e-6)
