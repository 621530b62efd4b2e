"""python -m examples.demo"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

import seqfuse

from . import blocks, conv_and_norm, gated_delta, mamba2, mamba3, rnn, rope, rwkv7
from .show import Function, Show

Arrays = list[NDArray[Any]]


def run_eager(function: Function, inputs: Arrays, seeds: Arrays) -> tuple[Arrays, Arrays]:
    tensors = [paddle.to_tensor(array, stop_gradient=False) for array in inputs]
    outputs = list(function(*tensors))
    grads = paddle.grad(outputs, tensors, [paddle.to_tensor(seed) for seed in seeds])
    return [y.numpy() for y in outputs], [grad.numpy() for grad in grads]


def run_static(function: Function, inputs: Arrays, seeds: Arrays) -> tuple[Arrays, Arrays]:
    feed = {f"x{index}": array for index, array in enumerate([*inputs, *seeds])}
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            data = [paddle.static.data(name, x.shape, x.dtype.name) for name, x in feed.items()]
            for variable in data[: len(inputs)]:
                variable.stop_gradient = False
            outputs = list(function(*data[: len(inputs)]))
            grads = paddle.static.gradients(outputs, data[: len(inputs)], data[len(inputs) :])
            results = paddle.static.Executor().run(feed=feed, fetch_list=outputs + grads)
    finally:
        paddle.disable_static()
    return results[: len(outputs)], results[len(outputs) :]


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def time_passes(function: Function, inputs: Arrays, seeds: Arrays) -> list[float]:
    tensors = [paddle.to_tensor(array, stop_gradient=False) for array in inputs]
    grads, outputs = [paddle.to_tensor(seed) for seed in seeds], list(function(*tensors))
    return [
        milliseconds(lambda: function(*tensors)),
        milliseconds(lambda: paddle.grad(outputs, tensors, grads, retain_graph=True)),
    ]


def error(actual: Arrays, expected: Arrays) -> float:
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def report(show: Show) -> bool:
    """Prints the op's lines, and returns whether it is accurate."""
    random = np.random.default_rng(0)
    inputs = [show.spread * random.standard_normal(shape, "float32") for shape in show.shapes]
    outputs = show.plain(*map(paddle.to_tensor, inputs))
    seeds = [random.standard_normal(y.shape, "float32") for y in outputs]
    wide_inputs, wide_seeds = ([x.astype("float64") for x in xs] for xs in (inputs, seeds))
    expected = run_eager(show.plain, wide_inputs, wide_seeds)
    modes = [run(show.fused, inputs, seeds) for run in (run_eager, run_static)]
    fused, plain = (time_passes(function, inputs, seeds) for function in (show.fused, show.plain))

    accurate = True
    for index, direction in enumerate(["forward", "backward"]):
        eager, static = (error(results[index], expected[index]) for results in modes)
        accurate &= eager <= show.tolerance and static <= show.tolerance
        print(
            f"{show.name:32}{direction:9}{eager:8.1e}{static:9.1e}"
            f"{fused[index]:10.2f}{plain[index]:10.2f}{plain[index] / fused[index]:9.1f}x"
        )
    return accurate


def main() -> None:
    problem = seqfuse.paddle_gpu_problem()
    paddle.set_device("cpu" if problem else "gpu")
    where = f"the CPU, because {problem}" if problem else paddle.device.cuda.get_device_name()
    print(f"SeqFuse {seqfuse.__version__} and Paddle {paddle.__version__}, in float32 on {where}.")
    print("Errors are relative to plain Paddle ops in float64. Times are eager.\n")
    print(f"{'':41}{'error':>13}{'milliseconds':>22}")
    print(f"{'':41}{'eager':>8}{'static':>9}{'SeqFuse':>10}{'plain':>10}{'speed-up':>10}")
    inaccurate = [
        show.name
        for family in (rope, rnn, rwkv7, gated_delta, mamba2, mamba3, conv_and_norm, blocks)
        for show in family.shows()
        if not report(show)
    ]
    if inaccurate:
        sys.exit(f"error: outside the tolerance: {', '.join(inaccurate)}")


if __name__ == "__main__":
    main()
