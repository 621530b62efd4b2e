"""Inputs for the generalized delta rule, shaped like those of a real RWKV-7."""

import numpy as np
from op_test import Case, random_bounds, scattered

FORMS = ("double_exp", "log", "logit")


def w_for(d, form):
    """The w that gives these decays."""
    with np.errstate(divide="ignore"):
        log = np.log(d)
        if form == "logit":
            return -np.log(-np.exp(-0.5) / log - 1)
        return log if form == "log" else np.log(-log)


def tokens(shape, random, decay="double_exp", d=None):
    """The six inputs, for a shape of (..., key_dim, value_dim). `d` is a decay or a list to mix."""
    *leading, key_dim, value_dim = shape
    r, k, unit, logits = random.standard_normal((4, *leading, key_dim))
    unit /= np.linalg.norm(unit, axis=-1, keepdims=True)
    usual = np.exp(-np.exp(-0.5) / (1 + np.exp(1 - 2 * logits)))
    return {
        "r": r,
        "w": w_for(usual if d is None else random.choice(np.atleast_1d(d), r.shape), decay),
        "k": k / 2,
        "v": random.standard_normal((*leading, value_dim)),
        "a": -unit,
        "b": unit * random.random(r.shape),
    }


def make_case(shape, states=None, random=None, d=None, mask=None, cu_seqlens=None, **attrs):
    """`shape` is (batch_size, seq_len, heads, key_dim, value_dim). `states` counts rows."""
    random = random or np.random.default_rng(shape)
    inputs = tokens(shape, random, attrs.get("decay", "double_exp"), d)
    if mask is not None:
        for x in inputs.values():
            x[mask.reshape(shape[:2]) == 0] = np.nan
    if attrs.get("head_first"):
        inputs = {name: x.swapaxes(1, 2).copy() for name, x in inputs.items()}
    if states is not None:
        inputs["initial_state"] = random.standard_normal((states, shape[2], shape[4], shape[3]))
    if mask is not None:
        inputs["mask"] = mask
    if cu_seqlens is not None:
        inputs["cu_seqlens"] = np.asarray(cu_seqlens)
    return Case(inputs, attrs)


def random_dims(random):
    key_dim = random.choice([2, 5, 8, 24, 64, 64, 72, 128, 136])
    return int(key_dim), int(
        key_dim if random.random() < 0.6 else random.choice([3, 16, 64, 128, 200])
    )


def random_case(random):
    packed = random.random() < 0.3
    batch_size = 1 if packed else int(random.choice([0, 1, 2, 2, 3]))
    seq_len = int(random.choice([0, 1, 2, 15, 16, 17, 32, 37, 50]))
    shape = (batch_size, seq_len, int(random.integers(1, 4)), *random_dims(random))
    bounds = random_bounds(random, seq_len) if packed else None
    mask = None
    if random.random() < 0.3:
        mask = (random.random(shape[:2]) < 0.7).astype(random.choice(["bool", "int64", "float64"]))
    case = make_case(
        shape,
        random.choice([None, 1, len(bounds) - 1 if packed else batch_size]),
        random,
        mask=mask,
        cu_seqlens=bounds,
        decay=str(random.choice(FORMS)),
        head_first=random.random() < 0.3,
        output_final_state=random.random() < 0.7,
        scale=random.choice([1.0, 0.3]),
        save=random.choice([None, None, False, True]),
    )
    case.layout = scattered(random) if random.random() < 0.4 else None
    case.dtypes = {"w": "state"} if random.random() < 0.3 else {}
    return case


def random_step_case(random):
    batch_size, heads = int(random.choice([0, 1, 2, 5])), int(random.integers(1, 4))
    key_dim, value_dim = random_dims(random)
    attrs = {"decay": str(random.choice(FORMS)), "head_first": random.random() < 0.3, "scale": 0.5}
    with_axis = (batch_size, heads, 1) if attrs["head_first"] else (batch_size, 1, heads)
    leading = with_axis if random.random() < 0.5 else (batch_size, heads)
    inputs = tokens((*leading, key_dim, value_dim), random, attrs["decay"])
    rows = random.choice([1, batch_size, batch_size])
    inputs["state"] = random.standard_normal((rows, heads, value_dim, key_dim))
    dtypes = {"w": "state"} if random.random() < 0.3 else {}
    return Case(inputs, attrs, dtypes, layout=scattered(random) if random.random() < 0.3 else None)
