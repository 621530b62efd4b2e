"""The ops around RWKV-7's recurrence: token shift, key preparation, value residual and output."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from conv_cases import padded_bounds, random_holes
from op_test import (
    DTYPES,
    GPU_DTYPES,
    TOLERANCES,
    Case,
    OpTest,
    assert_close,
    normal,
    scattered,
    widened,
)
from reference import rwkv7

KEY = (["k", "rate"], ["k_k", "k_a"])
VALUE = (["v", "v_first", "logit"], ["v0"])
OUTPUT = (list("yrkvg"), ["r_k", "weight", "bias"])


def head_case(names, shape, random=None, **attrs):
    random = random or np.random.default_rng(shape)
    inputs = {name: normal(*shape, random=random) for name in names[0]}
    return Case(inputs | {name: normal(*shape[2:], random=random) for name in names[1]}, attrs)


def vary(case, parameters, random):
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {name: "state" for name in parameters if random.random() < 0.5}
    return case


def random_head_case(names, random):
    sizes = [0, 1, 3], [0, 1, 7, 40], [1, 3], [5, 8, 24, 64, 128, 264]
    shape = tuple(int(random.choice(choices)) for choices in sizes)
    return vary(head_case(names, shape, random), names[1], random)


class TestFusedRwkv7Key(OpTest):
    op = "fused_rwkv7_key"
    reference = staticmethod(rwkv7.fused_rwkv7_key)
    random_case = staticmethod(functools.partial(random_head_case, KEY))
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple(KEY[0])
    cases = {
        "aligned": head_case(KEY, (2, 5, 3, 64)),
        "logit": head_case(KEY, (1, 3, 2, 16), rate_is_logit=True),
        "odd": replace(head_case(KEY, (1, 3, 2, 7)), unused=(1,)),
    }


class TestFusedRwkv7Value(OpTest):
    op = "fused_rwkv7_value"
    reference = staticmethod(rwkv7.fused_rwkv7_value)
    random_case = staticmethod(functools.partial(random_head_case, VALUE))
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple(VALUE[0])
    cases = {"aligned": head_case(VALUE, (2, 5, 3, 64))}


class TestFusedRwkv7Output(OpTest):
    op = "fused_rwkv7_output"
    reference = staticmethod(rwkv7.fused_rwkv7_output)
    random_case = staticmethod(functools.partial(random_head_case, OUTPUT))
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple(OUTPUT[0])
    cases = {
        "aligned": head_case(OUTPUT, (2, 5, 3, 64)),
        "odd": head_case(OUTPUT, (1, 3, 2, 7), eps=0.1),
    }


def shift_case(shape, mixes, previous=False, cu_seqlens=None, random=None, mu_axes=(), mask=None):
    random = random or np.random.default_rng(shape)
    inputs = {"x": normal(*shape, random=random)}
    inputs |= {f"mu{i}": random.random((*mu_axes, shape[2])) for i in range(mixes)}
    if previous:
        rows = shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
        inputs["previous"] = normal(rows, shape[2], random=random)
    if mask is not None:
        inputs["mask"] = np.array(mask)
        inputs["x"][inputs["mask"] == 0] = np.nan
    if cu_seqlens is not None:
        inputs["cu_seqlens"] = np.array(cu_seqlens)
        inputs["x"][:, cu_seqlens[-1] :] = np.nan
    return Case(inputs)


def random_shift_case(random):
    shape = [int(random.choice(x)) for x in ([0, 1, 1, 3], [0, 1, 4, 9, 150], [3, 8, 12, 136])]
    mask = random_holes(random, shape[:2]) if random.random() < 0.5 else None
    bounds = padded_bounds(random, shape[1]) if shape[0] == 1 else None
    mixes, previous = random.choice([1, 1, 2, 6]), random.random() < 0.6
    case = shift_case(shape, mixes, previous, bounds, random, mask=mask)
    return vary(case, ["mu0", "mu1", "previous"], random)


def with_listed_mu(function, x, previous=None, cu_seqlens=None, mask=None, **mus):
    return function(x, [mus[name] for name in sorted(mus)], previous, cu_seqlens, mask=mask)


class TestFusedTokenShift(OpTest):
    op = "fused_token_shift"
    reference = staticmethod(functools.partial(with_listed_mu, rwkv7.fused_token_shift))
    random_case = staticmethod(random_shift_case)
    gpu_dtypes = GPU_DTYPES
    cases = {
        "one": replace(shift_case((2, 9, 16), 1), unused=(1,)),
        "six": shift_case(
            (1, 13, 8), 6, True, [0, 1, 1, 11], mu_axes=(1, 1), mask=[np.arange(13) % 5 > 0]
        ),
    }

    def call(self, F, **arguments):
        mixed, last = with_listed_mu(F.fused_token_shift, **arguments)
        return (*mixed, last)


def test_one_mu_gives_one_tensor(eager):
    x = np.array([[[2.0], [4.0]]], "float32")
    mixed, last = eager.call("fused_token_shift", x, np.array([0.25], "float32"))
    assert (mixed.ravel().tolist(), last.tolist()) == ([1.5, 3.5], [[4]])


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize("mixes", [1, 6])
def test_a_shift_with_more_spans_than_the_gpu_has_warps(eager, mixes):
    TestFusedTokenShift().check(eager, "float16", shift_case((3, 2051, 1032), mixes, True))


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize(
    ("shape", "mixes"), [((5, 1, 72), 6), ((2, 7, 40), 3), ((3, 901, 1032), 2)]
)
def test_the_mixes_of_a_dense_batch_take_turns(eager, dtype, shape, mixes):
    """The largest x has several stretches, and the last of them is not full."""
    TestFusedTokenShift().check(eager, dtype, shift_case(shape, mixes, True))


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize(
    ("shape", "unused"),
    [((1, 9, 8), ()), ((3, 40, 24), (1,)), ((2, 37, 264), (0,)), ((1, 4097, 8), ())],
)
def test_the_gradient_of_one_mu_over_many_blocks(eager, dtype, shape, unused):
    TestFusedTokenShift().check(eager, dtype, replace(shift_case(shape, 1, True), unused=unused))


@pytest.mark.runners(hosts=["torch"], modes=["eager"])
@pytest.mark.parametrize("mixes", [1, 6])
def test_a_shift_skips_masked_runs_that_are_longer_than_a_span(eager, mixes):
    steps = np.arange(700)
    mask = [steps >= 600, steps < 70, (steps < 2) | (steps == 300) | (steps > 650), steps < 0]
    TestFusedTokenShift().check(eager, "float32", shift_case((4, 700, 8), mixes, True, mask=mask))


def test_bad_bounds_of_a_shift_raise_or_give_nan(eager, monkeypatch):
    test = TestFusedTokenShift()
    inputs = test.rounded(shift_case((1, 3, 8), 1, True, [0, 1, 6]), "float32")
    arguments = lambda **x: test.call(eager.F, **x), inputs, ["x", "mu0", "previous"], [inputs["x"]]
    if eager.device == "gpu":
        outputs, grads = eager.run(*arguments)
        assert all(np.isnan(x).all() for x in (*outputs, *grads.values()))
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(
        ValueError, match="fused_token_shift: cu_seqlens must end at or before seq_len = 3"
    ):
        eager.run(*arguments)


def test_a_key_of_zeros_gives_zeros(eager):
    inputs = TestFusedRwkv7Key().rounded(head_case(KEY, (1, 2, 1, 8)), "float32")
    inputs["k"][...] = 0
    assert not np.any(eager.call("fused_rwkv7_key", **inputs))


@pytest.mark.parametrize("dtype", GPU_DTYPES)
def test_the_output_of_token_65537_is_computed(eager, dtype):
    case = head_case(OUTPUT, (1, 65537, 1, 8))
    inputs = {name: x.astype(DTYPES[dtype]) for name, x in case.inputs.items()}
    (out,) = eager.call("fused_rwkv7_output", **inputs)
    (expected,), _ = rwkv7.fused_rwkv7_output(**widened(inputs))
    assert_close(out[:, -2:], expected[:, -2:], TOLERANCES[dtype])


X = np.zeros((1, 2, 3, 4), "float32")


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        ("fused_token_shift", (X[0], X[0, 0, 0, :3]), ValueError, r"mu0 must be .* channels = 4"),
        ("fused_token_shift", (X[0], []), ValueError, "mu must list 1 to 6 tensors, but has 0"),
        ("fused_token_shift", (X[0], 0.5), TypeError, "mu must be a tensor or a list of them"),
        ("fused_rwkv7_key", (X, X, X[0, 0, 0], X[0, 0]), ValueError, r"k_k must be \[num_heads, h"),
        (
            "fused_rwkv7_key",
            (X, X.astype("float16"), *X[0]),
            TypeError,
            "rate must be float32 like",
        ),
        (
            "fused_rwkv7_output",
            (*[X] * 5, *[X[0, 0]] * 3, -1),
            ValueError,
            "eps must be at least 0",
        ),
    ],
)
def test_bad_arguments(runner, op, arguments, error, message):
    with pytest.raises(error, match=f"{op}: {message}"):
        runner.call(op, *arguments)
