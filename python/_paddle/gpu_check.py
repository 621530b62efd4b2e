"""Finds out whether Paddle's own kernels work on the GPU.

A Paddle that was not compiled for the card, such as 2.6.2 on Hopper, returns garbage from them
with no error.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np
import paddle
from paddle.base import core

pending = bool(paddle.is_compiled_with_cuda())  # until a call on a GPU has been through `warn`


@functools.cache
def gpu_problem(index: int | None = None) -> str | None:
    """Why a Paddle program cannot use this GPU, by default the current one; or None if it can."""
    if not paddle.is_compiled_with_cuda():
        return f"Paddle {paddle.__version__} is a CPU build"
    if paddle.device.cuda.device_count() == 0:
        return "Paddle finds no GPU"
    if index is None:
        device = paddle.get_device()
        index = int(device.partition(":")[2]) if device.startswith("gpu:") else 0
    place = paddle.CUDAPlace(index)
    values = np.arange(1, 65, dtype="float32")
    try:
        with paddle.base.dygraph.guard(place):
            tensor = paddle.to_tensor(values, place=place)
            if np.array_equal((tensor + tensor).cast("int64").numpy(), 2 * values):
                return None
        outcome = "return wrong values"
    except (OSError, RuntimeError) as error:
        outcome = f"fail ({str(error).strip().splitlines()[-1]})"
    return (
        f"Paddle {paddle.__version__}'s own kernels {outcome} on this "
        f"{paddle.device.cuda.get_device_name(index)}. SeqFuse's kernels are not affected, but "
        "the rest of a program is. Install a Paddle 3 GPU wheel: "
        "https://www.paddlepaddle.org.cn/install/quick"
    )


def warn(tensor: Any) -> None:
    """Gives the problem as a warning, if a call on this tensor uses a GPU."""
    global pending
    if isinstance(tensor, paddle.Tensor) and paddle.base.framework.in_dygraph_mode():
        if not tensor.place.is_gpu_place() or core.is_cuda_graph_capturing():
            return
        problem = gpu_problem(tensor.place.gpu_device_id())
    elif paddle.get_device().startswith("gpu"):
        problem = gpu_problem()
    else:
        return
    pending = False
    if problem:
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
