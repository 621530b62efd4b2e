"""A small serving engine in Paddle, to show an engine's author which calls to make.

It batches continuously over pools, prefills in chunks beside decoding, caches prefixes, and
verifies drafts that it looks up in the prompt. Its calls have fixed shapes, as CUDA graphs need.

python -m examples.serve --layer mamba2
"""

from __future__ import annotations

import argparse
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Embedding, LayerList, LayerNorm, Linear
from paddle.utils import flatten

import seqfuse
from seqfuse.incubate import nn

from .char_lm import positive, read_text, train

BLOCK = 64  # the cache holds the states after multiples of this many tokens
LAYERS: dict[str, Any] = {
    "gdn": partial(nn.GatedDeltaNet, expand_v=1, head_dim=16, num_heads=4),
    "kda": partial(nn.KimiDeltaAttention, head_dim=16, num_heads=4),
    "mamba2": partial(nn.Mamba2, d_state=16, headdim=16),
    "mamba3": partial(nn.Mamba3, d_state=16, headdim=16),
    "mimo": partial(nn.Mamba3, d_state=16, headdim=16, is_mimo=True),
    "rwkv7": partial(nn.RWKV7TimeMix, head_dim=16),
}


class Model(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, layer: str, vocabulary: int, hidden: int) -> None:
        super().__init__()
        self.embedding = Embedding(vocabulary, hidden)
        self.mixers = LayerList([LAYERS[layer](hidden), nn.RWKV7ChannelMix(hidden)])
        self.norms = LayerList([LayerNorm(hidden) for _ in self.mixers])
        self.head = paddle.nn.Sequential(LayerNorm(hidden), Linear(hidden, vocabulary))

    def forward(self, tokens: paddle.Tensor, state: Any = None, **serving: Any) -> Any:
        """Returns the logits, and each mixer's last result: its state, or else its snapshots."""
        x, lasts = self.embedding(tokens), []
        for index, mixer in enumerate(self.mixers):
            change, *_, last = mixer(self.norms[index](x), state=state and state[index], **serving)
            x = x + change
            lasts.append(last)
        return self.head(x), lasts


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the text so far
    end: int  # their number when the request is finished
    read: int = 0  # how many of them its state has read


class Engine:
    def __init__(self, model: Model, slots: int = 4, drafts: int = 3, cached: int = 16) -> None:
        """It runs `slots` requests at once, and keeps `cached` prefixes. `drafts` is at most 7."""
        self.model, self.drafts, self.cached = model, drafts, cached
        self.pools = [mixer.make_pool(slots * (1 + drafts)) for mixer in model.mixers]
        # Each slot has a row for its state, which comes first, and one for each drafted token.
        self.rows = np.arange(slots * (1 + drafts)).reshape(slots, -1)
        self.running: dict[int, Request] = {}  # by slot
        self.cache: dict[tuple[int, ...], list[paddle.Tensor]] = {}  # the oldest first
        self.counts: Counter[str] = Counter()

    def serve(self, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
        """The likeliest `count` tokens after each prompt."""
        if not all(map(len, prompts)):
            raise ValueError("a prompt must have at least one token")
        requests = [Request(list(prompt), len(prompt) + count) for prompt in prompts]
        waiting = deque(requests)
        while waiting or self.running:
            for slot in range(len(self.rows)):
                if waiting and slot not in self.running:
                    self.admit(slot, waiting.popleft())
            drafts = {slot: found for slot in self.running if (found := self.draft(slot))}
            if drafts:
                self.verify(drafts)
            if others := [slot for slot in self.running if slot not in drafts]:
                self.advance(others)
            self.running = {slot: r for slot, r in self.running.items() if len(r.tokens) < r.end}
        return [request.tokens[request.end - count : request.end] for request in requests]

    def admit(self, slot: int, request: Request) -> None:
        """Starts after the longest cached prefix that leaves a token to read."""
        self.running[slot] = request
        for length in range((len(request.tokens) - 1) // BLOCK * BLOCK, 0, -BLOCK):
            if states := self.cache.get(tuple(request.tokens[:length])):
                for pool, state in zip(flatten(self.pools), states, strict=True):
                    pool[int(self.rows[slot, 0])] = state
                request.read = length
                self.counts["tokens from the cache"] += length
                return

    def advance(self, slots: list[int]) -> None:
        """One packed call: a token of each decoding request, and chunks of the prompts."""
        sizes, tokens, room = np.zeros(len(self.rows), int), [], 2 * BLOCK
        for slot in sorted(slots):
            unread = self.running[slot].tokens[self.running[slot].read :]
            # A chunk ends at a block's end, so that the next one's snapshots do too.
            sizes[slot] = len(unread) if len(unread) <= room + 1 else room - room % BLOCK
            room -= max(sizes[slot] - 1, 0)
            tokens += unread[: sizes[slot]]
        resumes = [slot in slots and self.running[slot].read > 0 for slot in range(len(sizes))]
        likeliest, snapshots = self.call(
            [tokens + [0] * (2 * BLOCK + len(sizes) - len(tokens))],  # padded to a fixed size
            cu_seqlens=paddle.to_tensor(np.cumsum([0, *sizes])),
            state_indices=paddle.to_tensor(np.where(sizes > 0, self.rows[:, 0], -1)),
            has_initial_state=paddle.to_tensor(resumes),  # so no row is ever cleared
            snapshot_every=BLOCK if self.cached else None,
        )
        prefixes = []  # in the order of the snapshots
        for slot in sorted(slots):
            request = self.running[slot]
            ends = range(request.read + BLOCK, request.read + sizes[slot] + 1, BLOCK)
            prefixes += [tuple(request.tokens[:end]) for end in ends]
            request.read += sizes[slot]
            if request.read == len(request.tokens):
                request.tokens.append(likeliest[0][sizes[: slot + 1].sum() - 1])
        for row, prefix in enumerate(prefixes if self.cached else ()):
            self.cache[prefix] = [states[row].clone() for states in flatten(snapshots)]
            if len(self.cache) > self.cached:
                del self.cache[next(iter(self.cache))]

    def draft(self, slot: int) -> list[int]:
        """For a decoding request, what followed its last two tokens when they last came."""
        tokens, read = self.running[slot].tokens, self.running[slot].read
        for start in range(len(tokens) - 1, 1, -1) if read == len(tokens) - 1 else ():
            if tokens[start - 2 : start] == tokens[-2:]:
                return tokens[start : start + self.drafts]
        return []

    def verify(self, drafts: dict[int, list[int]]) -> None:
        """One step over each request's last token and its draft, which saves every state."""
        tokens, saves = np.zeros_like(self.rows), np.full_like(self.rows, -1)
        for slot, draft in drafts.items():
            tokens[slot, : 1 + len(draft)] = self.running[slot].tokens[-1:] + draft
            saves[slot, : 1 + len(draft)] = self.rows[slot, : 1 + len(draft)]
        indices = {"state_indices": saves[:, 0], "save_indices": saves}
        likeliest, _ = self.call(tokens, **{k: paddle.to_tensor(x) for k, x in indices.items()})
        for slot, draft in drafts.items():
            accepted, request = 0, self.running[slot]
            while accepted < len(draft) and draft[accepted] == likeliest[slot][accepted]:
                accepted += 1
            request.tokens += likeliest[slot][: 1 + accepted]
            request.read += 1 + accepted
            self.rows[slot, [0, accepted]] = self.rows[slot, [accepted, 0]]  # the whole roll-back
            self.counts["drafted tokens accepted"] += accepted
            self.counts["drafted tokens rejected"] += len(draft) - accepted

    def call(self, tokens: Any, **serving: Any) -> tuple[list[list[int]], Any]:
        with paddle.no_grad():
            logits, lasts = self.model(paddle.to_tensor(tokens), self.pools, **serving)
        return logits.argmax(-1).tolist(), lasts


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny model, and serve some requests.")
    parser.add_argument("--layer", choices=LAYERS, default="gdn", type=str.lower)
    parser.add_argument("--steps", type=positive, default=200, help="of training; default: 200")
    arguments = parser.parse_args()

    paddle.set_device("cpu" if seqfuse.paddle_gpu_problem() else "gpu")
    paddle.seed(0)
    text = np.frombuffer(read_text(None).encode("ascii", "ignore"), np.uint8).astype("int64")
    model = Model(arguments.layer, 128, 64)
    print(f"The loss is {list(train(model, text, arguments.steps, 16, 64))[-1]:.2f}")

    engine = Engine(model)
    prompts = [text[:length].tolist() for length in range(200, 600, 50)]  # which share prefixes
    for prompt, answer in zip(prompts, engine.serve(prompts, 40), strict=True):
        print(f"{bytes(prompt[-20:]).decode()!r} -> {bytes(answer).decode()!r}")
    for name, count in engine.counts.items():
        print(f"{count} {name}")


if __name__ == "__main__":
    main()
