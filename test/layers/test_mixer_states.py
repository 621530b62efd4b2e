"""The layers whose state is a convolution's and a scan's: Gated DeltaNet, KDA and Mamba-2."""

import numpy as np
import pytest
import runners
from mixer_cases import X, assert_same_results, make, results_of
from op_test import TOLERANCES, assert_close

pytestmark = runners.kernels_in_paddle_and_torch
each_layer = pytest.mark.parametrize(
    "name", ["gated_delta_net", "kda", "mamba2", "mamba2_with_mlp"]
)
in_paddle = pytest.mark.runners(hosts=["paddle"])
DELTA_OPTIONS = [{}, {"use_short_conv": False}, {"conv_size": 1}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, options) for name in ("gated_delta_net", "kda") for options in DELTA_OPTIONS),
        ("mamba2", {"d_conv": 1}),
        ("mamba2_with_mlp", {}),
    ],
    ids=str,
)
def test_a_split_at_any_token_equals_one_call(eager, name, options):
    if 1 in options.values() and not eager.has_empty_tensors:
        pytest.skip("this Paddle's custom ops cannot return an empty tensor")
    layer, _ = make(eager, name, **options)
    x = eager.tensor(X[:, :7])
    whole, final = layer(x)
    for split in range(1, 7):
        first, state = layer(x[:, :split])
        second, state = layer(x[:, split:], state)
        assert_close(np.concatenate(eager.arrays([first, second]), 1), eager.array(whole), 1e-5)
        assert_close(eager.array(state[1]), eager.array(final[1]), 1e-5)


@each_layer
def test_a_masked_token_is_skipped(eager, name):
    layer, _ = make(eager, name)
    kept = np.arange(21) % 3 == 1
    y, state = layer(eager.tensor(X), mask=eager.tensor(np.stack([kept, kept])))
    expected, final = layer(eager.tensor(X[:, kept]))
    assert not eager.array(y)[:, ~kept].any()
    actual = [eager.array(y)[:, kept], *eager.arrays(state)]
    assert_same_results(actual, eager.arrays([expected, *final]))


@each_layer
def test_recomputation(eager, name):
    layer, _ = make(eager, name)
    expected = results_of(eager, layer, layer)
    if eager.host == "paddle":
        from paddle.distributed.fleet.utils import recompute
    else:
        from torch.utils.checkpoint import checkpoint as recompute
    x = eager.tensor(X, requires_grad=True)
    y, _ = recompute(layer, x, use_reentrant=False, preserve_rng_state=False)
    y.backward(eager.tensor(X))
    grads = [each.grad for _, each in sorted(layer.named_parameters())]
    assert_same_results(eager.arrays([y, x.grad, *grads]), expected)


@each_layer
@in_paddle
def test_a_saved_program_goes_on_from_a_state(eager, name, tmp_path):
    paddle = runners.require_host("paddle")
    layer, _ = make(eager, name)
    x = eager.tensor(X)
    _, state = layer(x)
    expected = eager.array(layer(x, state)[0])
    specs = [paddle.static.InputSpec([-1, *each.shape[1:]]) for each in state]
    paddle.jit.save(layer, str(tmp_path / "layer"), [paddle.static.InputSpec([-1, -1, 32]), specs])
    y = paddle.jit.load(str(tmp_path / "layer"))(x, *state)[0]
    assert_close(eager.array(y), expected, 1e-5)


@each_layer
@pytest.mark.runners(hosts=["torch"])
def test_a_state_is_carried_under_autocast(eager, name):
    torch = runners.require_host("torch")
    layer, _ = make(eager, name)
    x = eager.tensor(X)
    expected = eager.array(layer(x)[0][:, 20:])
    with torch.autocast(eager.place, torch.float16):
        y, state = layer(x[:, 20:], layer(x[:, :20])[1])
    assert [each.dtype for each in state] == [torch.float16, torch.float32]
    assert_close(eager.array(y), expected, 2 * TOLERANCES["float16"])  # several ops round in turn
