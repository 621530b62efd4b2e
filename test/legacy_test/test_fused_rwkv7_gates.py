"""`fused_rwkv7_gates`."""

import numpy as np
import pytest
from op_test import GPU_DTYPES, Case, OpTest, assert_close, normal, scattered
from reference import rwkv7


def make_case(shape, ranks, random=None, offset_axes=(1, 1)):
    """With four ranks it has the value branch."""
    random, channels, inputs = random or np.random.default_rng(shape), shape[2], {}
    for name, rank in zip("wagv", ranks, strict=False):
        inputs[f"x_{name}"] = normal(*shape, random=random)
        inputs[f"{name}1"] = normal(channels, rank, random=random) / channels**0.5
        inputs[f"{name}2"] = normal(rank, channels, random=random) / rank**0.5
        if name != "g":
            inputs[f"{name}0"] = normal(*offset_axes, channels, random=random)
    if len(ranks) == 4:
        inputs |= {name: normal(*shape, random=random) for name in ("v", "v_first")}
    return Case(inputs)


def random_case(random):
    shape = tuple(int(random.choice(x)) for x in ([0, 1, 3, 9], [1, 1, 2], [13, 64, 72, 1032]))
    sizes = [8, 24, 64, 168] if random.random() < 0.7 else [1, 5, 33]
    case = make_case(shape, random.choice(sizes, random.integers(3, 5)), random, offset_axes=())
    case.layout = scattered(random) if random.random() < 0.3 else None
    case.dtypes = {name: "state" for name in ("w0", "a0", "v0") if random.random() < 0.4}
    return case


class TestFusedRwkv7Gates(OpTest):
    op = "fused_rwkv7_gates"
    reference = staticmethod(rwkv7.fused_rwkv7_gates)
    random_case = staticmethod(random_case)
    gpu_dtypes = GPU_DTYPES
    cases = {
        "later block": make_case((5, 1, 64), [8, 16, 32, 8]),
        "first block": make_case((1, 2, 12), [3, 4, 5]),
    }


@pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager"], devices=["cpu"])
@pytest.mark.filterwarnings("ignore:.*needs a gradient")
def test_a_gradient_comes_from_the_fallback(eager):
    inputs = make_case((2, 1, 8), [3, 4, 5, 2]).inputs
    seeds = [np.ones((2, 1, 8))] * 4
    _, grads = eager.run(lambda **x: eager.F.fused_rwkv7_gates(**x), inputs, list(inputs), seeds)
    for name, x in inputs.items():
        step = 1e-6 * normal(*x.shape)
        ends = [rwkv7.fused_rwkv7_gates(**inputs | {name: x + s * step})[0] for s in (1, -1)]
        assert_close(np.array(np.vdot(grads[name], step)), np.subtract(*ends).sum() / 2, 1e-6, name)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_first": None}, TypeError, "v_first and x_v must be given together"),
        ({"a2": np.ones((3, 8), "float32")}, ValueError, r"a2 must be \[rank, channels\]"),
        ({"g1": np.ones((8, 5), "float16")}, TypeError, "g1 must be float32 like x_w"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    inputs = TestFusedRwkv7Gates().rounded(make_case((2, 1, 8), [3, 4, 5, 2]), "float32")
    with pytest.raises(error, match=f"fused_rwkv7_gates: {message}"):
        runner.call("fused_rwkv7_gates", **inputs | change)
