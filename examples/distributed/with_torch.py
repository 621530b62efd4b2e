"""torchrun --nproc-per-node 2 examples/distributed/with_torch.py"""

from __future__ import annotations

import argparse
import gc
import os
from typing import Any

import torch
import training

from seqfuse.torch import functional, nn


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = training.WIDTH
        self.embedding = torch.nn.Embedding(training.VOCABULARY, width)
        self.qkv, self.decay = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.mamba = nn.Mamba3(width, d_state=32, headdim=32)
        self.head = torch.nn.Linear(width, training.VOCABULARY)

    def forward(self, *arguments: Any) -> Any:
        return training.forward(self, functional, *arguments)


def train(arguments: argparse.Namespace, device: str, rank: int, ranks: int) -> None:
    torch.manual_seed(0)
    model = Model().to(device)
    parallel = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    framework = training.Framework(
        torch.distributed,
        torch.distributed.group.WORLD,
        lambda array: torch.tensor(array, device=device),
        lambda x: x.cpu().numpy(),
        lambda logits, targets: torch.nn.functional.cross_entropy(logits.mT, targets),
        optimiser.zero_grad,
        optimiser.step,
    )
    training.train(framework, model, parallel, arguments, rank, ranks)


def main() -> None:
    arguments = training.parse_arguments()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if ranks > 1:
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo")
    train(arguments, "cuda" if on_gpu else "cpu", rank, ranks)
    if ranks > 1:
        gc.collect()  # gloo can hang if the model's wrapper outlives the group
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
