"""Finds out whether Paddle's own kernels work on the GPU.

A Paddle that was not compiled for the card, such as 2.6.2 on Hopper, returns garbage from them
with no error.
"""

from __future__ import annotations

import functools

import numpy as np
import paddle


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
