"""`fused_mamba3_split`. test/layers/test_mamba_modules.py compares its layer with `mamba_ssm`'s."""

from dataclasses import replace

import numpy as np
import pytest
from op_test import GPU_DTYPES, Case, OpTest, normal, scattered
from reference import mamba3_split

PARAMETERS = ("dt_bias", "k_weight", "q_weight")


def make_case(leading, heads, key_dim, angles, flag=None, random=None, **attrs):
    random = random or np.random.default_rng(leading)
    channels = 2 * attrs.get("num_groups", 1) * key_dim + 3 * heads + angles
    inputs = {"x": 2 * normal(*leading, channels, random=random)}
    for name, size in zip(PARAMETERS, (heads, key_dim, key_dim), strict=True):
        inputs[name] = normal(size, random=random)
    return Case(inputs if flag is None else inputs | {"is_heavy_tail": np.array([flag])}, attrs)


def random_case(random):
    sizes = [0, 1, 3], [0, 1, 7, 40], [1, 3, 40], [4, 9, 128, 136], [1, 5, 33], [1, 4]
    batch_size, seq_len, *sizes, groups = [int(random.choice(choices)) for choices in sizes]
    activation = str(random.choice(["softplus", "heavy_tail"]))
    flag = [None, None, True, 0, 1][random.integers(5)]
    attrs = {"num_groups": groups, "A_activation": activation, "A_floor": 0.3}
    case = make_case((batch_size, seq_len), *sizes, flag, random, **attrs)
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {name: "state" for name in PARAMETERS if random.random() < 0.5}
    return case


class TestFusedMamba3Split(OpTest):
    op = "fused_mamba3_split"
    reference = staticmethod(mamba3_split.fused_mamba3_split)
    random_case = staticmethod(random_case)
    gpu_dtypes = GPU_DTYPES
    states = (2, 3, 5)
    cases = {
        "softplus": make_case((2, 5), 4, 16, 4, A_floor=0.3),
        "flag": replace(make_case((1, 3), 3, 6, 2, 1, num_groups=2, eps=0.1), unused=(0, 3, 4)),
    }


@pytest.mark.runners(modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize(("heads", "key_dim", "groups"), [(32, 128, 1), (70, 136, 2)])
def test_a_block_takes_several_tiles(eager, heads, key_dim, groups):
    case = make_case((3, 1501), heads, key_dim, 32, num_groups=groups)
    TestFusedMamba3Split().check(eager, "float32", case)


@pytest.mark.runners(modes=["eager", "fallback"])
def test_the_heavy_tail_has_a_slope_of_one_at_zero(eager):
    case = make_case((1, 2), 2, 4, 1, A_activation="heavy_tail")
    case.inputs["x"][..., 10:12] = 0
    TestFusedMamba3Split().check(eager, "float32", case)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_groups": 3}, r"x must have at least 2 \* num_groups .* = 30 channels, but has 15"),
        ({"num_groups": 0}, "num_groups must be from 1"),
        ({"A_activation": "relu"}, "A_activation must be 'softplus' or 'heavy_tail'"),
        ({"q_weight": np.ones(3, "float32")}, r"q_weight must be \[key_dim\]"),
    ],
)
def test_bad_arguments(runner, change, message):
    inputs = TestFusedMamba3Split().rounded(make_case((1, 2), 2, 4, 1), "float32")
    with pytest.raises(ValueError, match=f"fused_mamba3_split: {message}"):
        runner.call("fused_mamba3_split", **inputs | change)
