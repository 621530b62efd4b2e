"""Inputs for Mamba-3's scans and steps, shaped like those of a real model."""

import numpy as np
from op_test import Case, random_bounds, random_mask, scattered
from reference.mamba3 import STATE, WEIGHTS

WIDE = ("adt", "dt", "angles", *STATE, 1, 2, 3, 4)  # the inputs and outputs that are never half
SCALARS = ("adt", "dt", "trap")
TOKENS = ("q", "k", "v", "angles", "z")


def call(F, op, **arguments):
    """The op, with the parts of the state as arguments and outputs of their own."""
    state = [arguments.pop(name) for name in STATE if name in arguments] or None
    if "mimo" in op:
        arguments.setdefault("mimo_z", None)
    y, state = getattr(F, op)(**arguments, **{"state" if "step" in op else "initial_state": state})
    return (y, *(state or ()))


def make_case(
    shape, states=False, groups=1, angles=None, random=None, without=(), rank=None, **attrs
):
    """`shape` is (batch_size, seq_len, heads, value_dim, key_dim). A rank makes it multi-input."""
    ranks = [] if rank is None else [rank]
    batch_size, seq_len, heads, value_dim, key_dim = shape
    random = random or np.random.default_rng(shape)
    normal, count = random.standard_normal, key_dim // 4 if angles is None else angles
    dt = np.exp(random.uniform(-4, -0.5, (batch_size, heads, seq_len)))
    inputs = {
        "q": normal((batch_size, seq_len, *ranks, groups, key_dim)),
        "k": normal((batch_size, seq_len, *ranks, groups, key_dim)),
        "v": normal(shape[:4]),
        "adt": -dt * random.uniform(0, 0.5, dt.shape),
        "dt": dt,
        "trap": normal(dt.shape),
        "q_bias": normal((heads, *ranks, key_dim)),
        "k_bias": normal((heads, *ranks, key_dim)),
        "angles": normal((batch_size, seq_len, heads, count)),
        "d": normal(heads),
        "z": normal(shape[:4]),
    }
    if rank:
        inputs |= {name: 1 + normal((heads, rank, value_dim)) / 2 for name in WEIGHTS[:3]}
        inputs["norm_weight"] = 1 + normal((heads, value_dim)) / 2
    if (mask := attrs.pop("mask", None)) is not None:
        for x in (*map(inputs.get, TOKENS), *(inputs[name].swapaxes(1, 2) for name in SCALARS)):
            x[mask == 0] = np.nan
        inputs["mask"] = mask
    rows = batch_size
    if (bounds := attrs.pop("cu_seqlens", None)) is not None:
        inputs["cu_seqlens"], rows = np.asarray(bounds), len(bounds) - 1
    if states:
        inputs["theta"] = random.uniform(0, 2 * np.pi, (rows, heads, count))
        inputs["s"] = normal((rows, heads, value_dim, key_dim))
        inputs["k_prev"] = normal((rows, *ranks, heads, key_dim))
        inputs["v_prev"] = normal((rows, heads, value_dim))
    return Case({name: x for name, x in inputs.items() if name not in without}, attrs)


def cut(inputs, steps):
    """The inputs with only these steps. An int drops the axis."""
    time_second = (*TOKENS, "mask")
    return {
        name: x[:, :, steps] if name in SCALARS else x[:, steps] if name in time_second else x
        for name, x in inputs.items()
    }


def _random(random, batch_size, seq_len, states, mimo, **attrs):
    if mimo:
        attrs |= {"rank": int(random.integers(1, 6)), "norm_eps": random.choice([1e-5, 0.5])}
    groups, share = int(random.integers(1, 3)), int(random.integers(1, 4))
    groups += mimo and groups * share == 1  # a lone d's gradient may be near 0 by chance
    value_dim = int(random.choice([5, 16, 64, 64, 80, 128]))
    key_dim = int(random.choice([7, 16, 64, 72, 128, 128, 136]))
    case = make_case(
        (batch_size, seq_len, groups * share, value_dim, key_dim),
        states,
        groups,
        int(random.choice([0, 3, key_dim // 4, key_dim // 2])),
        random,
        [name for name in "dz" if random.random() < 0.3],
        **attrs,
    )
    if random.random() < 0.3:
        case.inputs["angles"] = case.inputs["angles"][:, :, :1].copy()
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {n: "state" for n in ("trap", "q_bias", "k_bias", "d") if random.random() < 0.5}
    if mimo:
        case.dtypes |= {name: "state" for name in WEIGHTS if random.random() < 0.5}
        if random.random() < 0.5:
            del case.inputs["norm_weight"]
        if "z" not in case.inputs and random.random() < 0.5:
            del case.inputs["mimo_z"]
    return case


def random_case(random, mimo=False):
    packed = random.random() < 0.3
    seq_len = int(random.choice([0, 1, 2, 17, 63, 64, 65, 130]))
    batch_size = 1 if packed else int(random.choice([0, 1, 2, 2]))
    case = _random(
        random,
        batch_size,
        seq_len,
        # A lone token's angles have no effect, and an error relative to 0 means nothing.
        random.random() < 0.6 or seq_len in (1, 2),
        mimo,
        cu_seqlens=random_bounds(random, seq_len) if packed else None,
        output_final_state=random.random() < 0.6,
        mask=random_mask(random, batch_size, seq_len),
        **({} if mimo else {"save": random.choice([None, None, False, True])}),
    )
    case.unused = tuple(index for index in range(1, 5) if random.random() < 0.3)
    return case


def random_step_case(random, mimo=False):
    case = _random(random, int(random.choice([0, 1, 2, 5])), 1, True, mimo)
    case.inputs = cut(case.inputs, 0) if random.random() < 0.5 else case.inputs
    return case


class Mamba3Ops:
    """What the tests in mamba_test.py need to know of Mamba-3's ops."""

    autocasts, states = tuple("qkvz"), WIDE
    make_case, cut = staticmethod(make_case), staticmethod(cut)
    tokens, state, final = ("v", "q", "k", "angles", "z", *SCALARS), STATE, "output_final_state"
    matrix = "s"

    def call(self, F, **arguments):
        return call(F, self.op, **arguments)

    def scan(self, F, **arguments):
        return call(F, self.op.replace("step", "scan"), **arguments, output_final_state=True)

    def without_forgetting(self, case):
        case.inputs["adt"][:] = -1e-5

    def give_a_large_state(self, case):
        case.inputs["s"] *= 1e5
        case.inputs["adt"] /= 10
        case.inputs["q"] *= 1e-3
        case.inputs["q_bias"] *= 1e-3
        case.inputs.pop("norm_weight", None)  # with which the scan has no 16-bit state
