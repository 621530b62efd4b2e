"""The low-rank branches of RWKV-7's time mix: one op for decoding, and else separate products."""

from __future__ import annotations

from .toolkit import Tensor, Toolkit

_MOST_DECODED = 128  # sequences, above which the framework's products are the faster


def run(kit: Toolkit, head_dim: int, tensors: list[Tensor]) -> list[Tensor]:
    """The arguments and results of `fused_rwkv7_gates`, without those that a first block lacks."""
    if _is_decoding(kit, tensors):
        return [y for y in kit.functional.fused_rwkv7_gates(*tensors) if y is not None]
    x_w, x_a, x_g, w0, w1, w2, a0, a1, a2, g1, g2, *value = tensors
    hidden = (x_w @ w1).tanh()
    # Under autocast w keeps the precision of w0.
    w = kit.affine(hidden, w2, w0) if hidden.dtype == w0.dtype else w0 + hidden @ w2
    rate = kit.affine(x_a @ a1, a2, kit.cast_like(a0, a2))
    results = [w, rate, kit.ops.sigmoid(x_g @ g1) @ g2]
    if not value:
        return results
    x_v, v, v_first, v0, v1, v2 = value
    heads = [v0.shape[-1] // head_dim, head_dim]
    tokens = [kit.split_heads(x, heads) for x in (v, v_first, x_v @ v1 @ v2)]
    return [*results, kit.functional.fused_rwkv7_value(*tokens, v0.reshape(heads)).flatten(2)]


def _is_decoding(kit: Toolkit, tensors: list[Tensor]) -> bool:
    x = tensors[0]
    if kit.expects_backward(tensors) or x.shape[1] != 1 or not 0 < x.shape[0] <= _MOST_DECODED:
        return False
    return not kit.autocasts(x) and all(each.dtype == x.dtype for each in tensors)
