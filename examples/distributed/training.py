"""The model and the training loop, which both frameworks share.

With `--split batch` each rank takes some rows. With `--split sequence` each takes a stretch of
every row: rotary embedding then needs the stretch's `offset`, and a scan the `sequence_group`.
Either way all ranks run at once, and the framework's own wrapper averages the gradients.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Tensor = Any  # the framework's
VOCABULARY, WIDTH, HEADS = 256, 64, 4


class Framework(NamedTuple):
    dist: Any  # the framework's `distributed`
    world: Any  # the group of all ranks
    tensor: Callable[[Any], Tensor]  # from a NumPy array
    numpy: Callable[[Tensor], Any]
    cross_entropy: Callable[[Tensor, Tensor], Tensor]
    clear_grads: Callable[[], object]
    update: Callable[[], object]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--split", choices=["batch", "sequence"], default="batch")
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__), help="any file")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=8, help="over all ranks")
    parser.add_argument("--seq-len", type=int, default=128, help="over all ranks")
    parser.add_argument("--record", type=Path, help="an .npz for the last loss and gradients")
    arguments = parser.parse_args()
    for name in ("steps", "batch_size", "seq_len"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if not arguments.text.is_file() or arguments.text.stat().st_size <= arguments.seq_len:
        parser.error(f"--text must be a file of more than {arguments.seq_len} bytes")
    return arguments


def forward(model: Any, F: Any, tokens: Tensor, offset: int, group: Any) -> Tensor:
    """Rotary linear attention by the delta rule, then Mamba-3. `group` may be None."""
    x = model.embedding(tokens)
    q, k, v = F.fused_qkv_rope(model.qkv(x), HEADS, HEADS, style="half", offset=offset)
    k = k * ((k * k).sum(-1).unsqueeze(-1) + 1e-6).rsqrt()
    decay = model.decay(x).reshape(q.shape)
    y, _ = F.generalized_delta_rule(
        q, decay, k, v, -k, 0.5 * k, decay="logit", scale=0.25, sequence_group=group
    )
    x = x + y.flatten(2)
    y, _ = model.mamba(x, sequence_group=group)
    return model.head(x + y)


def train(
    framework: Framework,
    model: Any,
    parallel: Any,
    arguments: argparse.Namespace,
    rank: int,
    ranks: int,
) -> None:
    """`parallel` is the model in the framework's data-parallel wrapper, or the model itself."""
    axis = ["batch", "sequence"].index(arguments.split)
    shape = arguments.batch_size, arguments.seq_len
    if shape[axis] % ranks:
        raise SystemExit(
            f"error: a {arguments.split} of {shape[axis]} does not split over {ranks} ranks"
        )
    shares_rows = ranks > 1 and arguments.split == "sequence"
    group = framework.world if shares_rows else None
    offset = rank * shape[1] // ranks if shares_rows else 0
    text = np.frombuffer(arguments.text.read_bytes(), np.uint8).astype(np.int64)
    random = np.random.default_rng(0)  # every rank draws the same batches
    for step in range(arguments.steps):
        places = random.integers(len(text) - shape[1], size=(shape[0], 1)) + np.arange(shape[1])
        places = np.split(places, ranks, axis)[rank]
        tokens, targets = framework.tensor(text[places]), framework.tensor(text[places + 1])
        framework.clear_grads()
        loss = framework.cross_entropy(parallel(tokens, offset, group), targets)
        loss.backward()
        loss = loss.detach() / ranks
        if ranks > 1:
            framework.dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step + 1}: loss {float(loss):.4f}", flush=True)
        if rank == 0 and arguments.record and step + 1 == arguments.steps:
            grads = {name: framework.numpy(x.grad) for name, x in model.named_parameters()}
            np.savez(arguments.record, loss=float(loss), **grads)
        framework.update()
