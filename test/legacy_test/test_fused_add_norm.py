"""`fused_add_norm`."""

from dataclasses import replace

import numpy as np
import pytest
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, Case, OpTest, assert_close, normal, scattered
from reference import norm


def make_case(shape, bias=True, random=None, **attrs):
    random = random or np.random.default_rng(shape)
    inputs = {name: normal(*shape, random=random) for name in ("x", "residual")}
    parameters = ["weight", "bias"][: 1 + bias]
    return Case(inputs | {name: normal(shape[-1], random=random) for name in parameters}, attrs)


def random_case(random):
    leading = [int(random.choice([0, 1, 2, 3, 5])) for _ in range(random.integers(4))]
    shape = (*leading, int(random.choice([7, 8, 72, 1024, 5120, 8200, 8195])))
    case = make_case(shape, random.random() < 0.5, random, rms=bool(random.random() < 0.5))
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {
        name: "state" for name in ("residual", "weight", "bias") if random.random() < 0.4
    }
    return case


class TestFusedAddNorm(OpTest):
    op = "fused_add_norm"
    reference = staticmethod(norm.fused_add_norm)
    random_case = staticmethod(random_case)
    gpu_dtypes = GPU_DTYPES
    cases = {
        "layer": make_case((2, 5, 64)),
        "rms": replace(make_case((3, 13), False, rms=True, eps=0.1), unused=(1,)),
    }

    def dtype_of(self, key, case, dtype, before_autocast=None):
        return super().dtype_of("residual" if key == 1 else key, case, dtype)


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize(("shape", "unused"), [((5003, 256), ()), ((700, 8200), (0,))])
def test_a_block_takes_several_rows(eager, shape, unused):
    TestFusedAddNorm().check(eager, "float16", replace(make_case(shape), unused=unused))


def test_a_large_mean_does_not_swamp_the_variance(eager):
    inputs = TestFusedAddNorm().rounded(make_case((3, 512)), "float32")
    inputs["residual"] += 1000
    out, total = eager.call("fused_add_norm", **inputs)
    wide = [x.astype(np.float64) for x in (total, 0 * total, inputs["weight"], inputs["bias"])]
    assert_close(out, norm.fused_add_norm(*wide)[0][0], 1e-4)  # the mean itself has float32's error


@pytest.mark.runners(hosts=["torch"], modes=["eager"])
@pytest.mark.parametrize("rms", [False, True])
def test_it_is_pytorchs_addition_and_norm(eager, rms):
    import torch

    inputs = TestFusedAddNorm().rounded(make_case((2, 3, 256), not rms), "bfloat16")
    out, total = eager.call("fused_add_norm", **inputs, rms=rms)
    x, residual, *parameters = [torch.tensor(x.astype("float32")) for x in inputs.values()]
    added = (x + residual).bfloat16().float()
    function = torch.nn.functional.rms_norm if rms else torch.nn.functional.layer_norm
    assert np.array_equal(total, added.numpy().astype(DTYPES["bfloat16"]))
    assert_close(out, function(added, [256], *parameters, eps=1e-5).numpy(), TOLERANCES["bfloat16"])


X = np.zeros((2, 4), "float32")


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, X[:1], X[0]), ValueError, r"residual must be \[2, 4\] like x"),
        ((X, X.astype("float16"), X[0]), TypeError, "residual must be float32 like x"),
        ((X, X, X[0], X[0, :3]), ValueError, r"bias must be \[channels\]"),
        ((X, X, X[0], None, -1), ValueError, "eps must be at least 0"),
    ],
)
def test_bad_arguments(runner, arguments, error, message):
    with pytest.raises(error, match=f"fused_add_norm: {message}"):
        runner.call("fused_add_norm", *arguments)
