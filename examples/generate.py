"""Samples from a recurrent language model."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import paddle


def generate(
    model: paddle.nn.Layer, prompt: list[int], count: int, temperature: float
) -> Iterator[int]:
    """Reads the prompt in one call, and then goes token by token.

    The model maps tokens and a state to logits and the next state. At a temperature of 0 it takes
    the likeliest token.
    """
    random, unread, state = np.random.default_rng(0), prompt, None
    for _ in range(count):
        with paddle.no_grad():
            logits, state = model(paddle.to_tensor([unread]), state)
        scores = logits[0, -1].numpy()
        unread = [int(np.argmax(scores + temperature * random.gumbel(size=len(scores))))]
        yield unread[0]
