"""Inputs for the causal convolution and its step."""

import numpy as np
from op_test import Case, is_floating, normal, random_bounds, scattered


def make_case(
    shape, width=4, bias=True, state=True, mask=None, cu_seqlens=None, random=None, **attrs
):
    """`shape` is x's."""
    random = random or np.random.default_rng([*shape, width])
    inputs = {"x": normal(*shape, random=random)}
    inputs["weight"] = normal(shape[-1], width, random=random) / 2
    if bias:
        inputs["bias"] = normal(shape[-1], random=random)
    if state:
        rows = shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
        inputs["initial_state"] = normal(rows, shape[-1], width - 1, random=random)
    if mask is not None:
        inputs["mask"] = np.array(mask)
        inputs["x"][inputs["mask"] == 0] = np.nan
    if cu_seqlens is not None:
        inputs["cu_seqlens"] = np.array(cu_seqlens)
        inputs["x"][:, cu_seqlens[-1] :] = np.nan
    return Case(inputs, {"activation": "silu", "output_final_state": state, **attrs})


def step_case(shape, width=4, bias=True, random=None, activation="silu"):
    inputs = make_case(shape, width, bias, random=random).inputs
    inputs["state"] = inputs.pop("initial_state")
    return Case(inputs, {"activation": activation})


def transposed(array):
    """A layout that swaps the last two of three axes in memory."""
    return array.swapaxes(1, 2).copy().swapaxes(1, 2) if array.ndim == 3 else array


def sliced(array):
    """A layout that cuts the last of three axes out of a wider one, at a multiple of 16 bytes."""
    if array.ndim != 3 or not is_floating(array):
        return array
    memory = np.full((*array.shape[:2], array.shape[2] + 24), np.nan).astype(array.dtype)
    memory[..., 8:-16] = array
    return memory[..., 8:-16]


def _vary(case, random):
    case.layout = [None, transposed, sliced, scattered(random)][random.integers(4)]
    case.dtypes = {name: "state" for name in ("weight", "bias") if random.random() < 0.5}
    case.unused = [(), (), (0,), (1,)][random.integers(4)] if len(case.inputs) > 3 else ()
    return case


def random_holes(random, shape):
    steps = np.arange(shape[1])
    cuts = random.integers(0, shape[1] + 1, (shape[0], 1))
    masks = steps >= cuts, steps < cuts, random.random(shape) < random.choice([0.03, 0.7])
    return masks[random.integers(3)].astype(random.choice(["bool", "int64"]))


def padded_bounds(random, seq_len):
    """A `cu_seqlens` that often ends early."""
    return random_bounds(random, seq_len if random.random() < 0.5 else random.integers(seq_len + 1))


def random_case(random):
    sizes = [0, 1, 1, 1, 2, 3], [0, 1, 2, 9, 64, 67, 150], [1, 5, 8, 24, 136]
    shape = tuple(int(random.choice(choices)) for choices in sizes)
    case = make_case(
        shape,
        int(random.choice([1, 2, 3, 4, 4, 4, 5, 8])),
        *(random.random(2) < 0.7).tolist(),
        random_holes(random, shape[:2]) if random.random() < 0.4 else None,
        padded_bounds(random, shape[1]) if shape[0] == 1 and random.random() < 0.6 else None,
        random,
        activation=[None, "silu"][random.integers(2)],
        output_final_state=True,
    )
    return _vary(case, random)


def random_step_case(random):
    batch_size, channels = (int(random.choice(x)) for x in ([0, 1, 3, 6], [1, 5, 8, 24, 264]))
    shape = (batch_size, *[1] * random.integers(2), channels)
    width, activation = int(random.choice([1, 2, 3, 4, 4, 8])), [None, "silu"][random.integers(2)]
    return _vary(step_case(shape, width, random.random() < 0.7, random, activation), random)
