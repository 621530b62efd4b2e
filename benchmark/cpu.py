"""python -m benchmark.cpu: the rows that need no GPU. It writes results/cpu.json."""

from __future__ import annotations

import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import paddle
import torch
from paddle.utils.cpp_extension import extension_utils

from examples.demo import mamba3, rope, rwkv7
from seqfuse._adapters.frameworks import paddle_flags, paddle_library
from seqfuse._paddle.eager import run_custom_op
from seqfuse.incubate import nn
from seqfuse.incubate.nn.functional import fused_rope
from seqfuse.torch import nn as torch_nn

from . import report
from .row import OURS, Figures, speedup_cell

# It only allocates its outputs.
BARE_OP = """
#include "paddle/extension.h"
std::vector<paddle::Tensor> Run(const paddle::Tensor& q, const paddle::Tensor& k) {
  return {paddle::empty_like(q), paddle::empty_like(k)};
}
PD_BUILD_OP(bare).Inputs({"q", "k"}).Outputs({"a", "b"}).SetKernelFn(PD_KERNEL(Run));
PD_BUILD_GRAD_OP(bare).Inputs({paddle::Grad("a"), paddle::Grad("b")})
    .Outputs({paddle::Grad("q"), paddle::Grad("k")}).SetKernelFn(PD_KERNEL(Run));
"""
RECURRENT_SHAPES = [(128, 1, 512), (128, 16, 256), (64, 64, 512)]  # length, batch size, hidden size
# The layers of real models, with batches that suit a CPU: the number of layers, whether they run in
# both directions, and then the length, batch size, input size and hidden size.
STACKS = {
    "Text recognition": (2, True, 80, 32, 512, 256),
    "Text recognition, one line": (2, True, 80, 1, 512, 256),
    "Mobile text recognition": (2, True, 80, 32, 288, 48),
    "Mobile text recognition, one line": (2, True, 80, 1, 288, 48),
    "Speech recognition": (1, True, 64, 8, 1024, 1024),
    "Source separation": (1, True, 250, 64, 64, 128),
    "Diarisation": (4, True, 589, 4, 60, 128),
    "Forecasting": (2, False, 168, 128, 16, 64),
    "Language model": (1, False, 70, 20, 400, 1150),
    "Odd": (3, True, 333, 7, 40, 201),
    "Streaming": (2, False, 4, 1, 640, 640),
}


def _race(
    ours: Callable[[], object],
    peer: Callable[[], object],
    calls: int = 1,
    rounds: int = 7,
    name: str = "Paddle",
) -> dict[str, str]:
    """Each contender makes this many calls."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(1 + rounds):
        for work, own in zip((ours, peer), times, strict=True):
            start = time.perf_counter()
            work()
            own.append((time.perf_counter() - start) / calls * 1e6)
    mine, theirs = (statistics.median(each[1:]) for each in times)
    return {
        OURS: f"{mine:.1f}",
        name: f"{theirs:.1f}",
        "Speed-up": speedup_cell(theirs / mine),
    }


def _work(function: Callable[..., Any], inputs: list[paddle.Tensor], training: bool) -> None:
    with paddle.set_grad_enabled(training):
        y = function(*inputs)[0]
    if training:
        y.backward(y.detach())


def _race_on(ours: Any, peer: Any, shapes: list[list[int]], training: bool) -> dict[str, str]:
    inputs = [paddle.to_tensor(0.1 * paddle.randn(shape), stop_gradient=False) for shape in shapes]
    return _race(partial(_work, ours, inputs, training), partial(_work, peer, inputs, training))


def _race_torch(stack: tuple[int, bool, int, int, int, int], training: bool) -> dict[str, str]:
    layers, bidirectional, seq_len, batch_size, inputs, hidden = stack
    x = torch.randn(seq_len, batch_size, inputs, requires_grad=True)

    def work(layer: torch.nn.LSTM) -> None:
        with torch.set_grad_enabled(training):
            y = layer(x)[0]
        if training:
            y.backward(y.detach())

    ours, peer = (
        partial(work, kind(inputs, hidden, layers, bidirectional=bidirectional))
        for kind in (torch_nn.LSTM, torch.nn.LSTM)
    )
    return _race(ours, peer, name="PyTorch")


@functools.cache
def _load_bare_op() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "bare.cc"), f"{folder}/bare.so"
        source.write_text(BARE_OP)
        flags = ["-std=c++17", *paddle_flags(), "-O2", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, source, paddle_library(), "-o", library], check=True)
        extension_utils.load_op_meta_info_and_register_op(library)


def _host_time(training: bool, offsets: Sequence[int]) -> dict[str, str]:
    """There is a call for each offset."""
    _load_bare_op()
    q, k = paddle.randn([2, 1, 1, 2, 8])
    q.stop_gradient = k.stop_gradient = not training

    def ours() -> None:
        for offset in offsets:
            fused_rope(q, k, style="half", offset=offset)

    def bare() -> None:
        for _ in offsets:
            run_custom_op("bare", q, k)

    return _race(ours, bare, len(offsets), rounds=50)


def rows() -> Iterator[Figures]:
    # These come first, since each op in use adds to the time of all.
    for name, training, offsets in (
        ("", False, [0] * 1000),
        (", recorded for backward", True, [0] * 1000),
        (", recorded, with a new offset each time", True, range(1000)),
    ):
        cells = partial(_host_time, training, offsets)
        yield Figures("A tiny eager call, against a bare custom op", f"`fused_rope`{name}", cells)
    for training in (False, True):
        table = f"Against plain Paddle ops, {'training' if training else 'forward'}"
        for show in (*rope.shows(), *rwkv7.shows(), *mamba3.shows()):
            yield Figures(
                table,
                f"`{show.name}`",
                partial(_race_on, show.fused, show.plain, show.shapes, training),
            )
        table = f"Against `paddle.nn`, {'training' if training else 'forward'}"
        for cell in ("LSTM", "GRU"):
            for seq_len, batch_size, hidden in RECURRENT_SHAPES:
                ours, peer = (getattr(each, cell)(hidden, hidden) for each in (nn, paddle.nn))
                cells = partial(_race_on, ours, peer, [[batch_size, seq_len, hidden]], training)
                yield Figures(table, f"{cell}, {seq_len}, {batch_size}, {hidden}", cells)
        table = f"Against `torch.nn.LSTM`, {'training' if training else 'forward'}"
        for model, stack in STACKS.items():
            sizes = ", ".join(map(str, stack[2:]))
            name = f"{model}: {stack[0]}{' ↔' if stack[1] else ''}; {sizes}"
            yield Figures(table, name, partial(_race_torch, stack, training))


def main() -> None:
    paddle.set_device("cpu")
    described = Path("/proc/cpuinfo").read_text().partition("model name")[2]
    processor = described.partition(":")[2].partition("\n")[0].strip() or "A processor"
    result = {
        "title": "On the CPU",
        "machine": f"{processor}, {len(os.sched_getaffinity(0))} threads",
        "versions": {"Paddle": paddle.__version__, "PyTorch": torch.__version__.partition("+")[0]},
        "rows": [row.record() for row in rows()],
    }
    print(report.markdown(result))
    (report.RESULTS / "cpu.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
