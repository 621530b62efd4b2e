"""The peers' own RWKV-7 and Mamba-3 models, with the sizes and the interface of models.py."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Identity, Linear, Module, ModuleList

from . import mamba_peer
from .families import rwkv7
from .models import EPS, VOCABULARY, WIDTH, Model


class _BlockCache(list[dict[str, Any]]):
    """One block's states, at either layer index. The peer's own cache also counts the tokens, for
    each of which `torch.compile` would compile again."""

    def __init__(self) -> None:
        super().__init__([dict.fromkeys(["conv_state", "recurrent_state", "ffn_state"])] * 2)

    def update(self, layer_idx: int, offset: int, **states: Any) -> None:
        self[layer_idx].update(states)


class Rwkv7(Module):
    """flash-linear-attention's model and loss. Its layer gets the scan's fastest settings."""

    def __init__(self, depth: int, tilelang: bool = False) -> None:
        super().__init__()
        from fla.layers import rwkv7 as layer
        from fla.models import RWKV7Config, RWKV7ForCausalLM

        scan = rwkv7.fla_scan(training=True, tilelang=tilelang)
        layer.chunk_rwkv7 = lambda chunk_size, **arguments: scan(**arguments)
        # None stands for the layer's own ranks, which are also SeqFuse's.
        ranks = {f"{name}_low_rank_dim": None for name in ("decay", "gate", "a", "v")}
        sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": depth}
        self.inner = RWKV7ForCausalLM(RWKV7Config(**sizes, **ranks, use_l2warp=False)).bfloat16()
        self.blocks = self.inner.model.layers
        for index, block in enumerate(self.blocks):
            torch.nn.init.normal_(block.ffn.value.weight, std=0.01)  # which starts as zeros
            # Or `torch.compile` would compile each block anew.
            block.attn.layer_idx = block.ffn.layer_idx = min(index, 1)

    def forward(self, tokens: Tensor, caches: list[Any] | None = None) -> tuple[Tensor, Any]:
        model, caches = self.inner.model, caches or [_BlockCache() for _ in self.blocks]
        x, v_first = model.embeddings(tokens), None
        for block, cache in zip(self.blocks, caches, strict=True):
            x, _, _, v_first = block(x, past_key_values=cache, use_cache=True, v_first=v_first)
        return self.inner.lm_head(model.norm(x)), caches

    def loss(self, tokens: Tensor) -> Any:
        return self.inner(tokens, shift_labels=tokens, use_cache=False).loss


class Mamba3(Module):
    """`mamba_ssm`'s blocks, joined as in its `MambaLMHeadModel`, which in 2.3.2 refuses Mamba-3."""

    loss = Model.loss

    def __init__(self, depth: int) -> None:
        super().__init__()
        mixer = mamba_peer.load("modules.mamba3")
        for name in ("mamba3_siso_combined", "mamba3_step_fn", "apply_rotary_qk_inference_fwd"):
            if kernel := getattr(mixer, name):
                setattr(mixer, name, torch.compiler.disable(kernel))

        class Mixer(mixer.Mamba3):  # type: ignore[name-defined,misc]
            def forward(self, u: Tensor, inference_params: Any) -> Any:
                """The original passes a length axis to its `step`, which takes none."""
                if inference_params is None:
                    return super().forward(u)
                return self.step(u[:, 0], *inference_params)[0][:, None]

        norm, block = mamba_peer.load("ops.triton.layer_norm"), mamba_peer.load("modules.block")
        self.embedding, self.head = Embedding(VOCABULARY, WIDTH), Linear(WIDTH, VOCABULARY, False)
        self.embedding.weight = self.head.weight
        self.norm = norm.RMSNorm(WIDTH, EPS)
        self.blocks = ModuleList(
            block.Block(WIDTH, Mixer, Identity, norm.RMSNorm, fused_add_norm=True)
            for _ in range(depth)
        )
        self.bfloat16()

    def forward(self, tokens: Tensor, states: list[Any] | None = None) -> tuple[Tensor, Any]:
        if tokens.shape[1] == 1 and states is None:
            mamba_peer.load("ops.cute.mamba3.mamba3_step_fn")  # which names what it lacks
            blocks: Any = self.blocks
            states = [block.mixer.allocate_inference_cache(len(tokens), 1) for block in blocks]
        x, residual = self.embedding(tokens), None
        for index, block in enumerate(self.blocks):
            x, residual = block(x, residual, states and states[index])
        return self.head(self.norm(x, residual)), states
