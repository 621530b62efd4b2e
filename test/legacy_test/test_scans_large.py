"""The scans' kernels on tensors of more than 2^31 elements, and on long grids."""

from functools import partial

import pytest
import runners
from gated_delta_cases import FUSED

torch = runners.require_host("torch")
pytestmark = [pytest.mark.slow, pytest.mark.runners(hosts=["torch"], devices=["gpu"])]

BATCH_SIZE = 2**31 // (128 * 16 * 64) + 1


@pytest.fixture(autouse=True)
def room():
    yield
    torch.cuda.empty_cache()


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda").mul_(0.1)


def check_last_row(function, batched, gradients=True):
    """The last row's outputs and gradients equal those of a call on it alone."""

    def last_row(tensors):
        leaves = [x.detach().requires_grad_(gradients) for x in tensors]
        outputs = function(*leaves)
        grads = torch.autograd.grad(outputs, leaves, outputs) if gradients else ()
        return [x[-1].detach().clone() for x in (*outputs, *grads)]

    assert max(x.numel() for x in batched) > 2**31
    for whole, alone in zip(last_row(batched), last_row([x[-1:] for x in batched]), strict=True):
        assert torch.equal(whole, alone)


def test_the_delta_rule(eager):
    x = random(BATCH_SIZE, 128, 16, 64)
    check_last_row(lambda x: eager.F.generalized_delta_rule(*[x] * 6, decay="logit")[:1], [x])


def test_the_ops_around_it(eager):
    x, weight = random(BATCH_SIZE, 128, 16, 64), random(16, 64)
    check_last_row(lambda x: eager.F.fused_rwkv7_key(x, x, weight, weight), [x])
    check_last_row(lambda x: [eager.F.fused_rwkv7_value(x, x, x, weight)], [x])
    check_last_row(lambda x: [eager.F.fused_rwkv7_output(*[x] * 5, *[weight] * 3)], [x])
    check_last_row(lambda x: eager.F.fused_token_shift(x, weight.flatten()), [x.flatten(2)])
    mus = [weight.flatten(), -weight.flatten()]
    check_last_row(lambda x: eager.F.fused_token_shift(x, mus)[0], [x.flatten(2)])


def mamba3_inputs(batch_size, seq_len):
    dt = random(batch_size, 16, seq_len, dtype=torch.float32).abs()
    angles = random(batch_size, seq_len, 1, 16, dtype=torch.float32)
    return [random(batch_size, seq_len, 1, 64), random(batch_size, seq_len, 16, 64), dt, angles]


def test_mamba3s_scan(eager):
    bias = random(16, 64)

    def scan(q, v, dt, angles):
        return eager.F.fused_mamba3_scan(q, q, v, -dt, dt, dt, bias, bias, angles, z=v)[:1]

    check_last_row(scan, mamba3_inputs(BATCH_SIZE, 128))


def test_mamba2s_scan_and_step(eager):
    A = -random(16, dtype=torch.float32).abs()
    options = {"D": A, "dt_bias": A, "dt_softplus": True}

    def arguments(x):
        return x, x[..., 0], A, x[:, :, :2], x[:, :, 2:4]

    x = random(BATCH_SIZE, 128, 16, 64)
    check_last_row(lambda x: [eager.F.fused_mamba2_scan(*arguments(x), z=x, **options)], [x])
    x = x.view(-1, 1, 16, 64)[: 2**31 // (16 * 64 * 64) + 1]
    state = random(len(x), 16, 64, 64, dtype=torch.float32)
    step = partial(eager.F.fused_mamba2_step, **options)
    check_last_row(lambda x, s: step(*arguments(x), state=s), [x, state], False)


def test_the_multi_input_scan_and_step(eager):
    """The scan has one rank and short keys, so that any workspaces fit, and only a forward pass."""

    def scan(q, v, dt, angles):
        q = q[:, :, None, :, :16]
        return eager.F.fused_mamba3_mimo_scan(
            q, q, v, -dt, dt, dt, *[w[:, :1, :16]] * 2, *[w[:, :1]] * 3, angles[..., :4], z=v
        )[:1]

    def step(q, v, dt, angles, s):
        q = q[:, :, None].expand(-1, -1, 2, -1, -1)
        state = s[:, :, 0, :16], s, s[:, :, 1:3].transpose(1, 2), s[:, :, 3]
        y, after = eager.F.fused_mamba3_mimo_step(
            q, q, v, -dt, dt, dt, *[w] * 5, angles, state=state
        )
        return y, *after

    w, batch_size = random(16, 2, 64), 2**31 // (16 * 64 * 64) + 1
    check_last_row(scan, mamba3_inputs(BATCH_SIZE, 128), gradients=False)
    s = random(batch_size, 16, 64, 64, dtype=torch.float32)
    check_last_row(step, [*mamba3_inputs(batch_size, 1), s], gradients=False)


def test_the_steps(eager):
    batch_size, bias = 2**31 // (16 * 64 * 64) + 1, random(16, 64)
    q, v, dt, angles = mamba3_inputs(batch_size, 1)
    s = random(batch_size, 16, 64, 64, dtype=torch.float32)

    def step(q, v, dt, angles, s):
        state = s[:, :, 0, :16], s, s[:, :, 1], s[:, :, 2]
        y, after = eager.F.fused_mamba3_step(q, q, v, -dt, dt, dt, bias, bias, angles, state=state)
        return y, *after

    check_last_row(step, [q, v, dt, angles, s], gradients=False)
    check_last_row(lambda v, s: eager.F.generalized_delta_rule_step(*[v] * 6, s), [v, s], False)


def test_the_trapezoid_weights(eager):
    x = random(2**31 // (32 * 1001) + 1, 32, 1001)
    check_last_row(lambda x: eager.F.fused_trapezoid_weights(x, x), [x])


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_gated_delta_rule(eager, per_channel):
    def arguments(x):
        return x[:, :, :8], x[:, :, 8:], x, x if per_channel else x[..., 0], x[..., 1]

    x = random(BATCH_SIZE, 128, 16, 64)
    check_last_row(lambda x: eager.F.gated_delta_rule(*arguments(x), **FUSED)[:1], [x])
    x = x.view(-1, 1, 16, 64)[: 2**31 // (16 * 64 * 64) + 1]
    state = random(len(x), 16, 64, 64, dtype=torch.float32)
    for state_v_first in (False, True):
        step = partial(eager.F.gated_delta_rule_step, state_v_first=state_v_first, **FUSED)
        check_last_row(lambda x, s, step=step: step(*arguments(x), s), [x, state], False)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [3, 4])
def test_the_convolution(eager, width, transposed):
    x = random(BATCH_SIZE, 1024, 128).mT if transposed else random(BATCH_SIZE, 128, 1024)
    conv = partial(eager.F.causal_conv1d, weight=random(1024, width), activation="silu")
    check_last_row(lambda x: conv(x, output_final_state=True), [x])


@pytest.mark.parametrize("width", [4, 5])
def test_the_convolutions_step(eager, width):
    x = random(2**31 // (3 * 8192) + 1, 8192)
    state, weight = random(*x.shape, width - 1), random(8192, width)
    check_last_row(lambda x, s: eager.F.causal_conv1d_step(x, weight, state=s), [x, state], False)


@pytest.mark.parametrize("channels", [128, 129])
def test_the_ops_on_rows(eager, channels):
    x, weight = random(BATCH_SIZE, 1024, channels), random(channels)
    check_last_row(lambda x: [eager.F.fused_gated_rms_norm(x, x, weight)], [x])
    check_last_row(lambda x: eager.F.fused_add_norm(x, x, weight, weight), [x])
    check_last_row(lambda x: [eager.F.fused_squared_relu(x)], [x])
    check_last_row(lambda x: eager.F.fused_mamba3_split(x, weight[:2], *[weight[:56]] * 2), [x])
