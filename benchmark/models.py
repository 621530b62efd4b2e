"""Language models with random weights, built on SeqFuse's ops or on the best peer's."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, LayerNorm, Linear, Module, ModuleList, RMSNorm

from seqfuse.torch import functional as F
from seqfuse.torch import nn

from . import mamba_peer, unfused
from .families import rope, rwkv7

WIDTH, VOCABULARY, EPS = 1024, 65536, 1e-5
RWKV7_DEPTH, MAMBA3_DEPTH = 24, 48
CONTEXT = 1024  # the tokens that attention sees while decoding


def _add_norm(ops: Any, norm: Any, x: Tensor, residual: Tensor | None) -> Any:
    """The norm of the sum, and the sum."""
    if residual is None:
        return norm(x), x
    rms = isinstance(norm, RMSNorm)
    return ops.fused_add_norm(x, residual, norm.weight, None if rms else norm.bias, norm.eps, rms)


class Model(Module):
    """A block maps x, the residual that is yet to be added to it, what the block before passes
    on, and its state to the same four."""

    def __init__(
        self, vocabulary: int, width: int, blocks: list[Module], tied: bool = False, ops: Any = F
    ) -> None:
        super().__init__()
        self.ops = ops
        self.embedding, self.blocks = Embedding(vocabulary, width), ModuleList(blocks)
        self.norm, self.head = RMSNorm(width, EPS), Linear(width, vocabulary, bias=False)
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor, states: list[Any] | None = None) -> tuple[Tensor, list[Any]]:
        x, residual, passed, after = self.embedding(tokens), None, None, []
        for index, block in enumerate(self.blocks):
            x, residual, passed, state = block(x, residual, passed, states and states[index])
            after.append(state)
        return self.head(_add_norm(self.ops, self.norm, x, residual)[0]), after

    def loss(self: Module, tokens: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(self(tokens)[0].flatten(0, 1), tokens.flatten())


class _Lstm(Module):
    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.layers: Module = (nn.LSTM if ours else torch.nn.LSTM)(1150, 1150, 3, batch_first=True)

    def forward(self, x: Tensor, residual: None, _: None, state: Any) -> tuple[Any, ...]:
        y, state = self.layers(x, state)
        return y, None, None, state


def _on(layer: Any, functional: Any) -> Any:
    """The layer with other ops in the place of SeqFuse's."""
    for module in layer.modules():
        if hasattr(module, "_kit"):
            module._kit = module._kit._replace(functional=functional)
    return layer


def _compiled(*names: str) -> dict[str, Any]:
    return {name: torch.compile(getattr(unfused, name), dynamic=False) for name in names}


def _rwkv7_peer() -> Any:
    """flash-linear-attention's recurrence, and torch.compile around it."""
    from fla.ops.rwkv7 import fused_recurrent_rwkv7

    def shift(x: Tensor, mu: Any, previous: Tensor | None, **_: None) -> tuple[Any, Tensor]:
        before = (
            torch.nn.functional.pad(x, (0, 0, 1, -1)) if previous is None else previous[:, None]
        )
        several = isinstance(mu, list)
        mixed = [x + (before - x) * each for each in (mu if several else [mu])]
        return mixed if several else mixed[0], x[:, -1]

    log_decay = torch.compile(lambda w: -math.exp(-0.5) * w.sigmoid(), dynamic=False)

    def key(k: Tensor, logit: Tensor, *weights: Tensor, rate_is_logit: bool) -> Any:
        return rwkv7.plain_key(k, logit.sigmoid(), *weights)

    def output(*arguments: Any) -> Tensor:
        return rwkv7.plain_output(*arguments[:-1])[0]  # which has the default eps built in

    def scan(r: Tensor, w: Tensor, *tokens: Tensor, initial_state: Any, **_: Any) -> Any:
        run = fused_recurrent_rwkv7 if r.shape[1] == 1 else rwkv7.fla_scan(training=True)
        return run(r, log_decay(w), *tokens, scale=1.0, initial_state=initial_state)

    return SimpleNamespace(
        fused_token_shift=torch.compile(shift, dynamic=False),
        fused_rwkv7_key=torch.compile(key, dynamic=False),
        fused_rwkv7_output=torch.compile(output, dynamic=False),
        generalized_delta_rule=scan,
        **_compiled(
            "fused_add_norm", "fused_squared_relu", "fused_rwkv7_value", "fused_rwkv7_gates"
        ),
    )


class _Rwkv7(Module):
    def __init__(self, functional: Any, index: int) -> None:
        super().__init__()
        self.ops, self.ln1, self.ln2 = functional, LayerNorm(WIDTH), LayerNorm(WIDTH)
        self.att = _on(nn.RWKV7TimeMix(WIDTH, 64, index, RWKV7_DEPTH), functional)
        self.ffn = _on(nn.RWKV7ChannelMix(WIDTH, None, index, RWKV7_DEPTH), functional)
        for weight in (self.att.output.weight, self.ffn.value.weight):  # which start as zeros
            torch.nn.init.normal_(weight, std=0.01)

    def forward(self, x: Tensor, residual: Any, v_first: Any, state: Any) -> tuple[Any, ...]:
        att, ffn = state or (None, None)
        x, residual = _add_norm(self.ops, self.ln1, x, residual)
        x, v_first, att = self.att(x, v_first, att)
        x, residual = _add_norm(self.ops, self.ln2, x, residual)
        x, ffn = self.ffn(x, ffn)
        return x, residual, v_first, (att, ffn)


def _mamba3_peer() -> Any:
    combined = mamba_peer.kernel("mamba3_siso_combined", "mamba3_siso_combined")
    step = mamba_peer.kernel("mamba3_siso_step", "mamba3_siso_step")

    def scan(*tensors: Tensor, initial_state: Any, **_: Any) -> Any:
        inputs, state = list(tensors), initial_state
        inputs[8] = inputs[8].expand(-1, -1, inputs[2].shape[2], -1)  # the angles
        if state is None and torch.is_grad_enabled():
            return combined(*inputs), None
        if state is None:
            y, *after = combined(*inputs, return_final_states=True)
            return y, after
        y, after = step(*mamba_peer.step_inputs(inputs), state)
        return y[:, None], after

    return SimpleNamespace(
        fused_mamba3_scan=scan, **_compiled("fused_add_norm", "fused_mamba3_split")
    )


class _Mamba3(Module):
    def __init__(self, functional: Any) -> None:
        super().__init__()
        self.ops, self.norm = functional, RMSNorm(WIDTH, EPS)
        self.mixer = _on(nn.Mamba3(WIDTH), functional)

    def forward(self, x: Tensor, residual: Any, _: None, state: Any) -> tuple[Any, ...]:
        x, residual = _add_norm(self.ops, self.norm, x, residual)
        x, state = self.mixer(x, state)
        return x, residual, None, state


class _Qwen3(Module):
    def __init__(self, rotate: Any) -> None:
        super().__init__()
        self.rotate, self.norms = rotate, ModuleList([RMSNorm(WIDTH), RMSNorm(WIDTH)])
        self.q_norm, self.k_norm = (torch.nn.Parameter(torch.ones(128)) for _ in range(2))
        self.qkv, self.out = Linear(WIDTH, 32 * 128, False), Linear(16 * 128, WIDTH, False)
        self.up, self.down = Linear(WIDTH, 2 * 3072, False), Linear(3072, WIDTH, False)

    def forward(self, x: Tensor, residual: None, _: None, cache: Any) -> tuple[Any, ...]:
        rotated = self.rotate(self.qkv(self.norms[0](x)), self.q_norm, self.k_norm)
        q, k, v = (each.transpose(1, 2) for each in rotated)
        decodes = x.shape[1] == 1
        if decodes:
            cache = cache or [each.repeat(1, 1, CONTEXT, 1) for each in (k, v)]
            cache[0][:, :, -1:], cache[1][:, :, -1:] = k, v
            k, v = cache
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=not decodes, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(torch.nn.functional.silu(gate) * up), None, None, cache


def lstm(ours: bool, seq_len: int) -> Module:
    return Model(10000, 1150, [_Lstm(ours)])


def rwkv7_model(ours: bool, seq_len: int) -> Module:
    functional = F if ours else _rwkv7_peer()
    blocks: list[Module] = [_Rwkv7(functional, index) for index in range(RWKV7_DEPTH)]
    return Model(VOCABULARY, WIDTH, blocks, ops=functional).bfloat16()


def mamba3_model(ours: bool, seq_len: int) -> Module:
    functional = F if ours else _mamba3_peer()
    blocks: list[Module] = [_Mamba3(functional) for _ in range(MAMBA3_DEPTH)]
    return Model(VOCABULARY, WIDTH, blocks, tied=True, ops=functional).bfloat16()


def qwen3(ours: bool, seq_len: int) -> Module:
    def fused(qkv: Tensor, q_norm: Tensor, k_norm: Tensor) -> Any:
        return F.fused_qkv_rope(qkv, 16, 8, style="half", q_norm=q_norm, k_norm=k_norm)

    plain = rope.plain_qkv(rope.Shape(1, seq_len, 16, 8, 128), "half")
    rotate = fused if ours else torch.compile(plain, dynamic=False)
    return Model(151936, WIDTH, [_Qwen3(rotate) for _ in range(28)], tied=True).bfloat16()
