"""The sequences of a batch."""

from itertools import pairwise


def spans_of(shape, cu_seqlens):
    """Each sequence's row and steps, for a shape that starts with batch_size and seq_len."""
    if cu_seqlens is None:
        return [(row, range(shape[1])) for row in range(shape[0])]
    return [(0, range(begin, end)) for begin, end in pairwise(cu_seqlens)]
