"""What the tests of fused_lstm, fused_gru and fused_rnn_stack share."""

import numpy as np
import pytest
from op_test import TOLERANCES, Case, normal, scattered

import seqfuse

GATES = {"lstm": 4, "gru": 3}
PRECISION_TOLERANCES = {"fp32": TOLERANCES["float32"], "tf32": 2e-3, "bf16": TOLERANCES["bfloat16"]}
BIASES = ("bias_ih", "bias_hh")
STATES = {"lstm": ("initial_h", "initial_c"), "gru": ("initial_h",)}
WEIGHTS = ("weight_ih", "weight_hh", *BIASES, "weight_ho")
HOPPER_KERNELS = ("cluster", "slim", "bulk")
KERNELS = ("narrow", "grid", *HOPPER_KERNELS)  # the persistent ones
HIDDEN_SIZES = {  # of the random cases, by the kernel that they must fit
    None: [5, 8, 17, 33, 64, 100, 150],
    "narrow": [6, 8, 18, 34, 64, 100, 128],
    "cluster": [6, 8, 18, 34, 64, 100, 150],
    "bulk": [6, 8, 18, 34, 64, 100, 150],
    "slim": [257, 300, 333],
}

_random = np.random.default_rng(3)


def force_kernel(monkeypatch: pytest.MonkeyPatch, kernel: str) -> None:
    """Makes every call that `kernel` does not fit raise. Skips a Hopper kernel that is absent."""
    monkeypatch.setenv("SEQFUSE_TEST_PATH", kernel)
    if kernel in HOPPER_KERNELS:
        try:
            seqfuse.rnn_path("lstm", 1, 320)
        except ValueError:
            pytest.skip(f"the {kernel} kernel needs Hopper, and a build for it")


def require_h100() -> None:
    import torch

    if torch.cuda.get_device_properties(0).multi_processor_count < 132:
        pytest.skip("these sizes are promised for an H100")


def make_case(cell, sizes, optional=None, lengths=None, proj_size=0, random=_random, **attrs):
    """`sizes` are batch_size, seq_len, input_size and hidden_size. The padding holds NaN."""
    batch_size, seq_len, input_size, hidden = sizes
    rows, output = GATES[cell] * hidden, proj_size or hidden
    shapes = {"weight_ih": (rows, input_size), "weight_hh": (rows, output)}
    optional = (*BIASES, *STATES[cell]) if optional is None else optional
    shapes.update({name: (rows,) for name in BIASES if name in optional})
    shapes.update({"weight_ho": (proj_size, hidden)} if proj_size else {})
    inputs = {name: random.uniform(-1, 1, shape) / hidden**0.5 for name, shape in shapes.items()}
    for name, size in (("initial_h", output), ("initial_c", hidden)):
        if name in optional:
            inputs[name] = normal(batch_size, size, random=random)
    x = normal(batch_size, seq_len, input_size, random=random)
    if lengths is not None:
        inputs["sequence_length"] = np.asarray(lengths)
        x[np.arange(seq_len) >= np.asarray(lengths)[:, None]] = np.nan
    return Case({"x": x.swapaxes(0, 1).copy() if attrs.get("time_major") else x, **inputs}, attrs)


def make_stack(cell, sizes, layers, *options, bidirectional=False, **attrs):
    """It takes `make_case`'s arguments too. The weights have their numbers in their names."""
    directions, cases = 1 + bidirectional, []
    for index in range(layers * directions):
        if index == directions:
            sizes = (*sizes[:2], directions * cases[0].inputs["weight_hh"].shape[1], sizes[3])
        cases.append(make_case(cell, sizes, *options, **attrs))
    inputs = {name: x for name, x in cases[0].inputs.items() if name not in WEIGHTS}
    for name in inputs.keys() & STATES[cell]:
        inputs[name] = np.stack([case.inputs[name] for case in cases])
    for index, case in enumerate(cases):
        inputs |= {f"{name}_{index}": x for name, x in case.inputs.items() if name in WEIGHTS}
    return Case(inputs, {**cases[0].attrs, "cell": cell, "bidirectional": bidirectional})


def call_stack(F, **arguments):
    count = sum([name.startswith("weight_ih") for name in arguments])
    weights = [[arguments.pop(f"{name}_{i}", None) for name in WEIGHTS] for i in range(count)]
    return F.fused_rnn_stack(weights=weights, **arguments)


def precisions_of(kernel):
    return ["tf32", "bf16"] if kernel in ("narrow", *HOPPER_KERNELS) else [*PRECISION_TOLERANCES]


def random_case(cell, random, kernel=None):
    """With a `kernel`, the case fits that one."""

    def chance(probability):
        return random.random() < probability

    batch_size = int(
        random.choice([0, 1, 2, 3, 17, 37, 150], p=[0.03, 0.2, 0.17, 0.2, 0.2, 0.1, 0.1])
    )
    seq_len = int(random.choice([0, 1, 2, 5, 11], p=[0.04, 0.16, 0.2, 0.3, 0.3]))
    hidden = int(random.choice(HIDDEN_SIZES.get(kernel, HIDDEN_SIZES[None])))
    names = [name for name in (*BIASES, *STATES[cell]) if chance(0.7)]
    lengths = random.integers(0, seq_len + 1, batch_size).astype(random.choice(["int32", "int64"]))
    case = make_case(
        cell,
        (batch_size, seq_len, int(random.choice([4, 7, 32])), hidden),
        names,
        lengths if chance(0.5) else None,
        proj_size=4 if cell == "lstm" and chance(0.15) else 0,
        random=random,
        reverse=chance(0.5),
        time_major=chance(0.5),
        precision=str(random.choice(precisions_of(kernel))),
        save=chance(0.8),
        **({"return_cells": chance(0.5)} if cell == "lstm" else {}),
    )
    case.unused = (int(random.integers(8)),)
    case.layout = scattered(random) if chance(0.3) else None
    return case


def tolerance(runner, case, dtype):
    on_gpu = dtype == "float32" and runner.device == "gpu"
    return (
        PRECISION_TOLERANCES[case.attrs.get("precision", "tf32")] if on_gpu else TOLERANCES[dtype]
    )
