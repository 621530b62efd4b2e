"""The sequences of a batch."""

from itertools import pairwise

import numpy as np


def spans_of(shape, cu_seqlens):
    """Each sequence's row and steps, for a shape that starts with batch_size and seq_len."""
    if cu_seqlens is None:
        return [(row, range(shape[1])) for row in range(shape[0])]
    return [(0, range(begin, end)) for begin, end in pairwise(cu_seqlens)]


def tokens_of(shape, cu_seqlens, mask):
    """For each sequence, the (row, step) of every token that the mask keeps."""
    return [
        [(row, t) for t in steps if mask is None or mask[row, t] != 0]
        for row, steps in spans_of(shape, cu_seqlens)
    ]


def zeroed(x, mask):
    """x, which starts with the mask's axes, with zeros for the masked tokens."""
    return x if x is None or mask is None else np.where(mask.T != 0, x.T, 0).T


def one_token(scan, tensors, shapes, values):
    """A step as `scan` on the tensors, reshaped to `shapes`. y is like the tensor `values`."""
    whole = {name: x.reshape(shapes.get(name, x.shape)) for name, x in tensors.items()}
    (y, *state), scan_backward = scan(**whole)

    def backward(y_grad, *state_grads):
        grads = scan_backward(y_grad.reshape(y.shape), *state_grads)
        return {name: grad.reshape(tensors[name].shape) for name, grad in grads.items()}

    return (y.reshape(tensors[values].shape), *state), backward
