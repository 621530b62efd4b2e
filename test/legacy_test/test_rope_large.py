"""The rotary kernels on tensors of more than 2^31 elements."""

import pytest
import runners

torch = runners.require_host("torch")
pytestmark = [pytest.mark.slow, pytest.mark.runners(hosts=["torch"], devices=["gpu"])]

SEQ_LEN = 524_289


@pytest.mark.parametrize("rotary_dim", [128, 126], ids=["tiled", "general"])
@pytest.mark.parametrize("normed", [False, True])
def test_the_last_token_equals_a_call_on_it_alone(eager, rotary_dim, normed):
    q = torch.randn(1, SEQ_LEN, 32, 128, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(128, device="cuda") if normed else None

    def last_token(x, offset):
        x = x.detach().requires_grad_()
        y, _ = eager.F.fused_rope(
            x, style="half", rotary_dim=rotary_dim, offset=offset, q_norm=weight
        )
        (grad,) = torch.autograd.grad(y, x, x.detach())
        return torch.cat([y[:, -1], grad[:, -1]])

    assert q.numel() > 2**31
    # A small call's kernel adds up a norm in another order, so that case takes more tokens.
    count = 512 if normed else 1
    assert torch.equal(last_token(q, 0), last_token(q[:, -count:], SEQ_LEN - count))


def test_the_packed_op_and_the_op_with_tables(eager):
    qkv = torch.randn(1, SEQ_LEN, 32 * 128, dtype=torch.bfloat16, device="cuda")
    whole = eager.F.fused_qkv_rope(qkv, 16, 8, style="half")
    alone = eager.F.fused_qkv_rope(qkv[:, -1:], 16, 8, style="half", offset=SEQ_LEN - 1)
    assert all(torch.equal(a[:, -1:], b) for a, b in zip(whole, alone, strict=True))

    q, table = qkv.view(1, SEQ_LEN, 32, 128), torch.randn(SEQ_LEN, 128, device="cuda")
    op = eager.F.fused_rotary_position_embedding
    whole, alone = op(q, sin=table, cos=table), op(q[:, -1:], sin=table[-1:], cos=table[-1:])
    assert torch.equal(whole[0][:, -1:], alone[0])
