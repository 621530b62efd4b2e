"""python -m paddle.distributed.launch --nproc_per_node 2 examples/distributed/with_paddle.py"""

from __future__ import annotations

import zlib  # noqa: F401  (loaded after Paddle 2.6, it crashes)
from typing import Any

import paddle
import training

import seqfuse
from seqfuse.incubate import nn


class Model(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        width = training.WIDTH
        self.embedding = paddle.nn.Embedding(training.VOCABULARY, width)
        self.qkv, self.decay = paddle.nn.Linear(width, 3 * width), paddle.nn.Linear(width, width)
        self.mamba = nn.Mamba3(width, d_state=32, headdim=32)
        self.head = paddle.nn.Linear(width, training.VOCABULARY)

    def forward(self, *arguments: Any) -> Any:
        return training.forward(self, nn.functional, *arguments)


def main() -> None:
    arguments, dist = training.parse_arguments(), paddle.distributed
    if seqfuse.paddle_gpu_problem():
        paddle.set_device("cpu")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    world = dist.init_parallel_env() if ranks > 1 else None
    paddle.seed(0)
    model = Model()
    parallel = paddle.DataParallel(model) if ranks > 1 else model
    optimiser = paddle.optimizer.Adam(3e-3, parameters=model.parameters())
    framework = training.Framework(
        dist,
        world,
        paddle.to_tensor,
        paddle.Tensor.numpy,
        paddle.nn.functional.cross_entropy,
        optimiser.clear_grad,
        optimiser.step,
    )
    training.train(framework, model, parallel, arguments, rank, ranks)


if __name__ == "__main__":
    main()
