"""fused_rnn_stack. test_fused_rnn.py has the cases of a single layer, which runs the same code."""

from dataclasses import replace

import numpy as np
import pytest
import rnn_cases
from op_test import GPU_DTYPES, OpTest, scattered
from reference import rnn
from rnn_cases import call_stack, force_kernel, make_stack, require_h100


def random_stack(random, kernel=None):
    """With a `kernel`, the case fits that one."""

    def chance(probability):
        return random.random() < probability

    cell, bidirectional = str(random.choice(["lstm", "gru"])), chance(0.6)
    batch_size, seq_len = (int(random.choice(x)) for x in ([0, 1, 2, 5, 37], [0, 1, 2, 5, 9, 12]))
    hidden = int(random.choice(rnn_cases.HIDDEN_SIZES.get(kernel, rnn_cases.HIDDEN_SIZES[None])))
    is_lstm = cell == "lstm"
    case = make_stack(
        cell,
        (batch_size, seq_len, int(random.choice([4, 7, 32])), hidden),
        int(random.integers(1, 4)),
        [name for name in (*rnn_cases.BIASES, *rnn_cases.STATES[cell]) if chance(0.7)],
        random.integers(0, seq_len + 1, batch_size) if chance(0.4) else None,
        proj_size=int(random.integers(3, 5)) if is_lstm and chance(0.25) else 0,
        random=random,
        bidirectional=bidirectional,
        time_major=chance(0.5),
        precision=str(random.choice(rnn_cases.precisions_of(kernel))),
        save=chance(0.8),
        return_cells=is_lstm and chance(0.4),
    )
    case.unused = (int(random.integers(8)),)
    case.layout = scattered(random) if chance(0.3) else None
    return case


class TestFusedRnnStack(OpTest):
    op = "fused_rnn_stack"
    reference = staticmethod(rnn.fused_rnn_stack)
    random_case = staticmethod(random_stack)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x",)
    tolerance = staticmethod(rnn_cases.tolerance)
    cases = {
        "lstm": make_stack(
            "lstm", (4, 7, 7, 18), 2, None, [1, 7, 0, 3], bidirectional=True, return_cells=True
        ),
        "gru": replace(make_stack("gru", (2, 5, 6, 21), 3, (), time_major=True), unused=(1,)),
        "projected": make_stack(
            "lstm", (3, 9, 5, 12), 2, ["bias_ih"], None, 5, bidirectional=True, save=False
        ),
    }

    def call(self, F, **arguments):
        return call_stack(F, **arguments)

    def dtype_of(self, key, case, dtype, before_autocast=None):
        if before_autocast and key == 1 and "initial_h" in case.inputs:
            return super().dtype_of("initial_h", case, before_autocast)
        if before_autocast and key == (2 if case.attrs["cell"] == "lstm" else 1):
            return "float32"
        return super().dtype_of(key, case, dtype)


TEST = TestFusedRnnStack()
each_cell = pytest.mark.parametrize("cell", rnn_cases.GATES)
on_the_gpu = pytest.mark.runners(hosts=["torch"], devices=["gpu"])


@on_the_gpu
@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize("path", ["stepwise", *rnn_cases.KERNELS])
def test_each_path(eager, path, dtype, monkeypatch):
    force_kernel(monkeypatch, path)
    for seed in range(12):
        case = random_stack(np.random.default_rng([seed, GPU_DTYPES.index(dtype)]), path)
        TEST.check(eager, dtype, case, f"seed {seed}: ")


@each_cell
@on_the_gpu
@pytest.mark.parametrize(
    ("dtype", "batch_size", "hidden"),
    [
        ("float32", 600, 128),
        ("float16", 130, 256),
        ("float32", 7, 201),
        ("bfloat16", 32, 1024),
        ("float32", 300, 400),
        ("float16", 9, 1500),
    ],
)
def test_the_directions_share_the_gpu_or_take_turns(eager, cell, dtype, batch_size, hidden):
    require_h100()
    lengths = 7 - np.arange(batch_size) % 8
    case = make_stack(cell, (batch_size, 7, 10, hidden), 1, None, lengths, bidirectional=True)
    first, second = (TEST.check(eager, dtype, case) for _ in range(2))
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


@on_the_gpu
@pytest.mark.parametrize(("dtype", "hidden"), [("float32", 326), ("float16", 301)])
def test_the_directions_add_up_an_unaligned_gradient(eager, dtype, hidden):
    case = make_stack("gru", (300, 8, hidden + 1, hidden), 2, bidirectional=True)
    TEST.check(eager, dtype, case)


@each_cell
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize("time_major", [False, True])
def test_a_few_tokens(eager, cell, dtype, time_major, monkeypatch):
    force_kernel(monkeypatch, "token")
    options = {"bidirectional": time_major, "time_major": time_major}
    case = make_stack(cell, (3, 5, 8, 132), 2, return_cells=cell == "lstm", **options)
    TEST.check(eager, dtype, case)


@pytest.mark.runners(modes=["eager"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("hidden", [21, 22])
def test_small_half_layers_whose_forward_pass_is_exact(eager, dtype, hidden):
    options = {"bidirectional": True, "return_cells": True}
    TEST.check(eager, dtype, make_stack("lstm", (3, 40, 7, hidden), 2, None, [40, 0, 7], **options))


@pytest.mark.runners(modes=["eager"])
def test_eight_layers_and_directions(eager):
    TEST.check(eager, "float32", make_stack("gru", (2, 7, 4, 6), 4, bidirectional=True))


def zeros(*shape):
    return np.zeros(shape, "float32")


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cell": "rnn"}, ValueError, "cell must be 'lstm' or 'gru', but is 'rnn'"),
        ({"bidirectional": True}, ValueError, "weights must have 2 of its items for each layer"),
        ({"weight_ih_1": zeros(12, 4)}, ValueError, r"weight_ih_1 .* \* output_size = 3"),
        ({"weight_hh_2": zeros(16, 4)}, ValueError, r"weight_hh_2 must be \[4 \* hidden_size"),
        ({"weight_hh_1": None}, TypeError, "weight_hh_1 must be a tensor"),
        ({"weight_ho_1": zeros(3, 3)}, ValueError, "weight_ho must be given for all layers"),
        ({"initial_h": zeros(2, 2, 3)}, ValueError, r"initial_h .* num_layers \* directions = 3"),
        ({"cell": "gru", "return_cells": True}, ValueError, "a GRU has no"),
        ({f"weight_ih_{i}": zeros(12, 3) for i in range(9)}, ValueError, "weights must have at mo"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    given = TEST.rounded(make_stack("lstm", (2, 5, 4, 3), 3, ()), "float32") | change
    inputs = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    attrs = {name: x for name, x in given.items() if name not in inputs}
    with pytest.raises(error, match=f"fused_rnn_stack: {message}"):
        runner.run(lambda **tensors: call_stack(runner.F, **tensors, **attrs), inputs)
