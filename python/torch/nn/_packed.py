"""A PackedSequence, as the LSTM and GRU ops take it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ..functional.rnn import Packing


def check(layer: str, packed: PackedSequence, input_size: int, states: list[Tensor]) -> None:
    sizes = packed.batch_sizes
    if not len(sizes) or sizes[-1] < 1 or (sizes.diff() > 0).any():
        raise ValueError(
            f"{layer}: a PackedSequence's batch_sizes must be positive and never rise, "
            f"but are {sizes}"
        )
    wanted = [int(sizes.sum()), input_size]
    if list(packed.data.shape) != wanted:
        raise ValueError(
            f"{layer}: a PackedSequence's data must be [sum(batch_sizes), input_size] = "
            f"{wanted}, but its shape is {list(packed.data.shape)}"
        )
    for state in states:
        if state.dim() != 3 or state.shape[1] != sizes[0]:
            raise ValueError(
                f"{layer}: an initial state must be [num_layers * directions, batch_size "
                f"= {int(sizes[0])}, size], but its shape is {list(state.shape)}"
            )


def packing(batch_sizes: Tensor) -> Packing:
    sizes, steps = batch_sizes.unique_consecutive(return_counts=True)
    return Packing(torch.stack([steps, sizes], 1).flatten().tolist())


def padded_cells(cells: Tensor, batch_sizes: Tensor) -> Tensor:
    """From `[tokens, layers, 1, size]` to `[seq_len, layers, batch_size, size]`."""
    packed = PackedSequence(cells.squeeze(2), batch_sizes)
    return pad_packed_sequence(packed)[0].transpose(1, 2)
