"""Inputs for the gated delta rule, shaped like those of a real Gated DeltaNet or KDA."""

import numpy as np
from op_test import Case, random_bounds, random_mask, scattered

TOKENS = ("q", "k", "v", "g", "beta")
# Everything that the kernels can fuse.
FUSED = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}


def make_case(
    shape,
    per_channel=False,
    with_state=True,
    random=None,
    log_decay=None,
    mask=None,
    cu_seqlens=None,
    **attrs,
):
    """`shape` is (batch_size, seq_len, key_heads, heads, key_dim, value_dim).

    `log_decay` is a value of g or a list of them to mix, for a call without the gate.
    """
    random = random or np.random.default_rng(shape)
    *leading, key_heads, heads, key_dim, value_dim = shape
    q, k = random.standard_normal((2, *leading, key_heads, key_dim))
    if not attrs.get("use_qk_l2norm_in_kernel"):
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
    g = random.standard_normal((*leading, heads, *[key_dim] * per_channel))
    if log_decay is not None:
        g = random.choice(np.atleast_1d(log_decay).astype(float), g.shape)
    elif not attrs.get("use_gate_in_kernel"):
        g = -np.logaddexp(0, 1.5 * g - 3)
    beta = random.standard_normal((*leading, heads))
    if not attrs.get("use_beta_sigmoid_in_kernel"):
        beta = 1 / (1 + np.exp(-beta))
    v = random.standard_normal((*leading, heads, value_dim))
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    if mask is not None:
        for x in inputs.values():
            x[mask == 0] = np.nan
        inputs["mask"] = mask
    if attrs.get("use_gate_in_kernel"):
        inputs["A_log"] = random.uniform(-1, 1, heads)
        inputs["dt_bias"] = random.uniform(-4, -1, heads * (key_dim if per_channel else 1))
    if cu_seqlens is not None:
        inputs["cu_seqlens"] = np.asarray(cu_seqlens)
    if with_state:
        rows = shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
        dims = (value_dim, key_dim) if attrs.get("state_v_first") else (key_dim, value_dim)
        inputs["initial_state"] = random.standard_normal((rows, heads, *dims))
    return Case(inputs, {"output_final_state": True, **attrs})


def step_case(shape, per_channel=False, with_axis=False, **options):
    """`shape` is (batch_size, key_heads, heads, key_dim, value_dim)."""
    case = make_case((shape[0], 1, *shape[1:]), per_channel, **options)
    del case.attrs["output_final_state"]
    case.inputs["state"] = case.inputs.pop("initial_state")
    if not with_axis:
        case.inputs |= {name: case.inputs[name][:, 0] for name in TOKENS}
    return case


def _random_heads(random):
    key_heads, key_dim = random.integers(1, 3), random.choice([5, 8, 24, 64, 64, 72, 128, 136])
    value_dim = key_dim if random.random() < 0.5 else random.choice([3, 16, 64, 128, 200])
    return tuple(map(int, (key_heads, key_heads * random.integers(1, 4), key_dim, value_dim)))


def _random_options(random):
    options = {name: random.random() < 0.5 for name in (*FUSED, "per_channel", "state_v_first")}
    options["allow_neg_eigval"] = options["use_beta_sigmoid_in_kernel"] and random.random() < 0.5
    options["lower_bound"] = random.choice([None, None, -5.0])
    return {**options, "scale": random.choice([None, 0.3]), "random": random}


def _varied(case, random):
    """Picks the layout, the dtypes, and the form of the gate's parameters."""
    case.layout = scattered(random) if random.random() < 0.4 else None
    if "dt_bias" in case.inputs and random.random() < 0.3:
        heads = len(case.inputs["A_log"])
        if case.inputs["dt_bias"].size > heads:
            case.inputs["dt_bias"] = case.inputs["dt_bias"].reshape(heads, -1)
    for name in ("g", "beta", "A_log", "dt_bias"):
        if random.random() < 0.4:
            case.dtypes[name] = "state"
        elif name not in TOKENS and random.random() < 0.3:
            case.inputs.pop(name, None)
    return case


def random_case(random):
    packed = random.random() < 0.3
    batch_size = 1 if packed else int(random.choice([0, 1, 2, 2, 3]))
    seq_len = int(random.choice([0, 1, 2, 15, 16, 17, 37, 64, 65, 90]))
    mask = random_mask(random, batch_size, seq_len)
    case = make_case(
        (batch_size, seq_len, *_random_heads(random)),
        with_state=random.random() < 0.6,
        mask=mask,
        cu_seqlens=random_bounds(random, seq_len) if packed else None,
        output_final_state=random.random() < 0.7,
        **_random_options(random),
    )
    return _varied(case, random)


def random_step_case(random):
    shape = (int(random.choice([0, 1, 2, 5])), *_random_heads(random))
    case = step_case(shape, with_axis=random.random() < 0.5, **_random_options(random))
    return _varied(case, random)
