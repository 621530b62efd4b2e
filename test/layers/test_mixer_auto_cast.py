"""The mixing layers under `paddle.amp.auto_cast`."""

import contextlib

import numpy as np
import pytest
import runners
from mixer_cases import X, make, results_of
from op_test import TOLERANCES, assert_close

paddle = runners.require_host("paddle")

from runners.paddle_runner import IS_PADDLE_2, autocast_on_any_device  # noqa: E402

pytestmark = pytest.mark.runners(hosts=["paddle"], modes=["eager"])
CASES = [
    ("gated_delta_net", {}),
    ("gated_delta_net", {"use_gate": False, "use_short_conv": False}),
    ("kda", {}),
    ("mamba2", {}),
    ("mamba2_with_mlp", {}),
    ("normed_mamba3", {}),
    ("mimo", {}),
]


def is_half(x):
    return paddle.is_tensor(x) and x.dtype == paddle.bfloat16


def through_float32(function):
    """Stands in for a bfloat16 kernel. Operands of mixed dtypes go to Paddle as they are."""

    def kernel(*operands, **options):
        tensors = [x for x in operands if paddle.is_tensor(x)]
        if not all(map(is_half, tensors)):
            return function(*operands, **options)
        wide = [x.cast("float32") if is_half(x) else x for x in operands]
        return function(*wide, **options).cast("bfloat16")

    return kernel


@contextlib.contextmanager
def auto_cast(runner, level):
    """On the CPU Paddle lowers no matrix product and lacks half kernels, so these are added."""
    if IS_PADDLE_2 and runner.device == "cpu":
        pytest.skip("this Paddle's CPU cast to bfloat16 truncates instead of rounding")
    with contextlib.ExitStack() as stack:
        stack.enter_context(paddle.amp.auto_cast(level=level, dtype="bfloat16"))
        if runner.device == "cpu":
            stack.enter_context(autocast_on_any_device())
            patch = stack.enter_context(pytest.MonkeyPatch.context()).setattr
            matmul, concat = through_float32(paddle.matmul), paddle.concat

            def lowered(x, y, **options):
                return matmul(x.cast("bfloat16"), y.cast("bfloat16"), **options)

            def joined(parts, axis):
                return through_float32(lambda *each: concat(each, axis))(*parts)

            patch(paddle, "matmul", lowered)
            patch(paddle, "concat", joined)
            patch(paddle.nn.functional, "silu", through_float32(paddle.nn.functional.silu))
            patch(paddle.Tensor, "__add__", through_float32(paddle.Tensor.__add__))
        yield


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_carried_state(eager, name, options, level):
    layer, _ = make(eager, name, **options)
    x = eager.tensor(X)
    expected = eager.array(layer(x)[0])
    if level == "O2":
        paddle.amp.decorate(layer, level=level, dtype="bfloat16")
    with auto_cast(eager, level):
        first, state = layer(x[:, :20])
        second, state = layer(x[:, 20:], state)
    assert first.dtype == second.dtype == paddle.bfloat16
    assert state[1].dtype == paddle.float32
    y = np.concatenate(eager.arrays([first, second]), 1)
    assert_close(y, expected, 2 * TOLERANCES["bfloat16"])  # several ops round in turn


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_gradients_are_as_close_to_float32_as_pytorchs(eager, name, options, level):
    """Norms of small heads and the limits of dt magnify roundings, so no fixed bound holds."""
    torch, other = runners.require_host("torch"), runners.make("torch", "eager", "cpu")
    (layer, call), (twin, twin_call) = (make(each, name, **options) for each in (eager, other))
    exact = results_of(eager, layer, call)
    if level == "O2":
        paddle.amp.decorate(layer, level=level, dtype="bfloat16")
        twin.bfloat16()

    def lowered(x):
        with auto_cast(eager, level):
            return call(x)

    def errors(results):
        parts = [(x.astype(float) - y).ravel() for x, y in zip(results, exact, strict=True)]
        return np.array([np.linalg.norm(x) for x in (*parts[:2], np.concatenate(parts[2:]))])

    theirs = errors(results_of(other, twin, torch.autocast("cpu", torch.bfloat16)(twin_call)))
    np.testing.assert_array_less(errors(results_of(eager, layer, lowered)), 1.5 * theirs)


@pytest.mark.parametrize("name", ["gated_delta_net", "kda", "mamba2_with_mlp"])
def test_a_mask(eager, name):
    layer, _ = make(eager, name)
    x, mask = eager.tensor(X), eager.tensor((np.arange(42).reshape(2, 21) % 3).astype("float32"))
    expected = eager.array(layer(x, mask=mask)[0])
    with auto_cast(eager, "O1"):
        y, _ = layer(x, mask=mask)
    assert y.dtype == paddle.bfloat16
    assert_close(eager.array(y), expected, 2 * TOLERANCES["bfloat16"])
