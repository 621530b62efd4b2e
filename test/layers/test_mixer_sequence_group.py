"""The mixing layers with `sequence_group` give the whole sequence's outputs and gradients."""

import numpy as np
import pytest
from mixer_cases import X, assert_same_results, each_layer, make, results_of
from sequence_group_cases import group_of

STRETCHES = [slice(0, 9), slice(9, 11), slice(11, 21)]


@each_layer
@pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager"])
def test_three_ranks(eager, name):
    (layer, call), sent, ys, x_grads, shares = make(eager, name), {}, [], [], []
    parameters = [value for _, value in sorted(layer.named_parameters())]

    def run(rank):
        x = eager.tensor(X[:, STRETCHES[rank]].copy(), requires_grad=True)
        return x, call(x, sequence_group=group_of(eager, rank, 3, sent))[0]

    for rank in range(3):
        run(rank)
    for rank in reversed(range(3)):
        x, y = run(rank)
        seed = eager.tensor(X[:, STRETCHES[rank]].copy())
        x_grad, *share = eager.arrays(eager.gradients([y], [x, *parameters], [seed]))
        ys, x_grads, shares = [eager.array(y), *ys], [x_grad, *x_grads], [share, *shares]
    sums = [sum(each) for each in zip(*shares, strict=True)]
    actual = [np.concatenate(ys, 1), np.concatenate(x_grads, 1), *sums]
    assert_same_results(actual, results_of(eager, layer, call))
