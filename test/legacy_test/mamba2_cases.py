"""Inputs for Mamba-2's scan and step, shaped like those of a real model."""

import numpy as np
from op_test import Case, random_bounds, random_mask, scattered

TOKENS = ("x", "dt", "B", "C", "z")
SMALL = ("dt", "A", "D", "dt_bias")  # the inputs that may have a dtype of their own


def make_case(shape, states=False, groups=1, random=None, without=(), wide_D=False, **attrs):
    """`shape` is (batch_size, seq_len, heads, value_dim, key_dim)."""
    batch_size, seq_len, heads, value_dim, key_dim = shape
    random = random or np.random.default_rng(shape)
    normal, attrs = random.standard_normal, {"dt_softplus": True, **attrs}
    inputs = {
        "x": normal(shape[:4]),
        "dt": normal(shape[:3]),
        "A": -random.uniform(0.08, 0.25, heads),
        "B": normal((batch_size, seq_len, groups, key_dim)),
        "C": normal((batch_size, seq_len, groups, key_dim)),
        "D": normal((heads, value_dim) if wide_D else heads),
        "z": normal(shape[:4]),
        "dt_bias": random.uniform(-3, -1, heads),
    }
    if not attrs["dt_softplus"]:  # a few of these steps are negative
        inputs["dt"] = np.exp(inputs["dt"] - 2)
        inputs["dt_bias"] /= 100
    if (mask := attrs.pop("mask", None)) is not None:
        for name in TOKENS:
            inputs[name][mask == 0] = np.nan
        inputs["mask"] = mask
    rows = batch_size
    if (bounds := attrs.pop("cu_seqlens", None)) is not None:
        inputs["cu_seqlens"], rows = np.asarray(bounds), len(bounds) - 1
    if states:
        inputs["initial_states"] = normal((rows, heads, value_dim, key_dim))
    return Case({name: x for name, x in inputs.items() if name not in without}, attrs)


def give_real_gates(case):
    """Rates from -1 to -16, and steps from 0.001 to 10."""
    inputs = case.inputs
    steps = 10 ** np.random.default_rng(0).uniform(-3, 1, inputs["dt"].shape)
    inputs["dt"] = np.log(np.expm1(steps)) - inputs["dt_bias"]
    inputs["A"] = -np.geomspace(1, 16, len(inputs["A"]))


def cut(inputs, steps):
    """The inputs with only these steps. An int drops the axis."""
    return {name: x[:, steps] if name in (*TOKENS, "mask") else x for name, x in inputs.items()}


def step_case(shape, *arguments, **options):
    case = make_case(shape, *arguments, **options)
    if "initial_states" in case.inputs:
        case.inputs["state"] = case.inputs.pop("initial_states")
    return case


def _random(make, random, batch_size, seq_len, states, **attrs):
    # A head's gradient of A is one sum over all tokens, which may be near 0 by chance. No relative
    # error is small then, so a case has several heads, whose decays are of one order.
    groups, share = [(1, 4), (2, 2), (4, 1), (2, 3)][random.integers(4)]
    value_dim = int(random.choice([5, 16, 64, 64, 80, 128]))
    key_dim = int(random.choice([7, 16, 64, 72, 128, 128, 136, 256]))
    case = make(
        (batch_size, seq_len, groups * share, value_dim, key_dim),
        states,
        groups,
        random,
        [name for name in ("D", "z", "dt_bias") if random.random() < 0.3],
        wide_D=random.random() < 0.3,
        dt_softplus=random.random() < 0.7,
        dt_limit=[(0.0, np.inf), (0.0, np.inf), (0.05, 0.3), (-np.inf, 0.2)][random.integers(4)],
        **attrs,
    )
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {name: "state" for name in SMALL if random.random() < 0.5}
    return case


def random_case(random):
    packed = random.random() < 0.3
    batch_size = 1 if packed else int(random.choice([0, 1, 2, 2]))
    seq_len = int(random.choice([0, 1, 2, 17, 63, 64, 65, 130]))
    case = _random(
        make_case,
        random,
        batch_size,
        seq_len,
        # Without a state a lone token's decay has no effect, and no error is small beside 0.
        random.random() < 0.6 or seq_len in (1, 2),
        mask=random_mask(random, batch_size, seq_len),
        cu_seqlens=random_bounds(random, seq_len) if packed else None,
        return_final_states=random.random() < 0.6,
        save=random.choice([None, None, False, True]),
    )
    case.unused = (1,) if random.random() < 0.3 else ()
    return case


def random_step_case(random):
    case = _random(step_case, random, int(random.choice([0, 1, 2, 5])), 1, True)
    case.inputs = cut(case.inputs, 0) if random.random() < 0.5 else case.inputs
    return case
