"""A Mamba-3 language model in Paddle, which char_lm.py trains."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import Embedding, LayerList, LayerNorm, Linear

from seqfuse.incubate import nn


class Mamba3Model(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, vocabulary: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding = Embedding(vocabulary, hidden)
        self.norms = LayerList([LayerNorm(hidden) for _ in range(layers)])
        self.mixers = LayerList([nn.Mamba3(hidden, d_state=64) for _ in range(layers)])
        self.head = paddle.nn.Sequential(LayerNorm(hidden), Linear(hidden, vocabulary))

    def forward(self, tokens: paddle.Tensor, state: Any = None) -> tuple[paddle.Tensor, Any]:
        x, after = self.embedding(tokens), []
        for index, mixer in enumerate(self.mixers):
            change, own = mixer(self.norms[index](x), state and state[index])
            x = x + change
            after.append(own)
        return self.head(x), after
