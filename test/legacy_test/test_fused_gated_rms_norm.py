"""fused_gated_rms_norm: values, gradients, layouts and errors."""

from dataclasses import replace

import numpy as np
from op_test import GPU_DTYPES, Case, OpTest, normal, scattered
from reference import norm

OP = "fused_gated_rms_norm"


def make_case(shape, random=None, **attrs):
    random = random or np.random.default_rng(shape)
    inputs = {name: normal(*shape, random=random) for name in ("x", "gate")}
    return Case(inputs | {"weight": normal(shape[-1], random=random)}, attrs)


def random_case(random):
    size, groups = int(random.choice([5, 8, 24, 64, 128, 136, 520])), int(random.choice([1, 1, 3]))
    rows = random.choice([0, 1, 2, 2, 3, 3, 5], random.integers(5))
    case = make_case(
        (*map(int, rows), groups * size),
        random,
        eps=float(random.choice([1e-6, 0.1])),
        activation=str(random.choice(["silu", "sigmoid"])),
        norm_before_gate=random.random() < 0.5,
        group_size=size if groups > 1 else None,
    )
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {"weight": "state"} if random.random() < 0.5 else {}
    return case


class TestFusedGatedRmsNorm(OpTest):
    op = OP
    reference = staticmethod(norm.fused_gated_rms_norm)
    random_case = staticmethod(random_case)
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x", "gate")
    cases = {
        "heads": replace(make_case((2, 5, 3, 64)), dtypes={"weight": "state"}),
        "groups": make_case(
            (3, 14), eps=0.1, activation="sigmoid", norm_before_gate=False, group_size=7
        ),
    }
