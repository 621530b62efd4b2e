"""The layers under Paddle's `recompute`, in its default, reentrant form."""

import numpy as np
import pytest
import runners
from mixer_cases import LAYERS, X, assert_same_results, layers_of, make

paddle = runners.require_host("paddle")

from paddle.distributed.fleet.utils import recompute  # noqa: E402
from runners.paddle_runner import IS_PADDLE_2  # noqa: E402

pytestmark = pytest.mark.runners(hosts=["paddle"])
RNNS = ["LSTM", "GRU", "LSTMCell", "GRUCell"]


def recomputed(function):
    options = {"preserve_rng_state": False} if IS_PADDLE_2 else {}  # which it cannot on the CPU
    return lambda *arguments: recompute(function, *arguments, **options)


@pytest.mark.parametrize("name", [*LAYERS, *RNNS])
@pytest.mark.parametrize("used", [slice(1), slice(None)], ids=["y", "all"])
def test_two_calls_that_share_a_state(eager, name, used):
    layer = getattr(layers_of(eager), name)(32, 8) if name in RNNS else make(eager, name)[0]
    tokens = X[:, 0].copy() if "Cell" in name else X

    def results(first, second):
        layer.clear_gradients()
        x = eager.tensor(tokens, requires_grad=True)
        inputs = [x * 1, *{"first_time_mix": [None], "time_mix": [x * 2]}.get(name, [])]
        y, *_, state = first(*inputs)
        outputs = [y, *paddle.utils.flatten(second(*inputs, state))[used]]
        random = np.random.default_rng(2)
        seeds = [eager.tensor(random.standard_normal(y.shape, "float32")) for y in outputs]
        sum((y * seed).sum() for y, seed in zip(outputs, seeds, strict=True)).backward()
        return eager.arrays([*outputs, x.grad, *[each.grad for each in layer.parameters()]])

    expected = results(layer, layer)
    assert_same_results(results(recomputed(layer), recomputed(layer.forward)), expected)


def test_another_function_keeps_its_results(eager):
    if not eager.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot multiply")
    x = eager.tensor(X, requires_grad=True)
    y = recomputed(lambda x: x * x)(x)
    y.sum().backward()
    assert_same_results(eager.arrays([y, x.grad]), [X * X, 2 * X])
