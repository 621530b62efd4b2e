"""A whole RWKV-7 model in Paddle. This runs an official checkpoint, and char_lm.py trains one.

python -m examples.rwkv7 RWKV-x070-World-0.1B.pth --prompt "The Eiffel Tower is in"
"""

from __future__ import annotations

import argparse
import codecs
import pickle
import sys
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle.nn import Embedding, LayerList, LayerNorm

import seqfuse
from seqfuse.incubate import nn

from .generate import generate

Weights = Mapping[str, NDArray[Any]]
_RANKS = {"decay_rank": "w1", "rate_rank": "a1", "value_rank": "v1", "gate_rank": "g1"}


class Block(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(
        self, hidden: int, index: int, layers: int, inner: int | None, **sizes: int
    ) -> None:
        super().__init__()
        self.ln0 = LayerNorm(hidden) if index == 0 else paddle.nn.Identity()
        self.ln1, self.ln2 = LayerNorm(hidden), LayerNorm(hidden)
        self.att = nn.RWKV7TimeMix(hidden, layer_id=index, num_layers=layers, **sizes)
        self.ffn = nn.RWKV7ChannelMix(hidden, inner, index, layers)

    def forward(self, x: paddle.Tensor, v_first: Any, state: Any) -> tuple[paddle.Tensor, Any, Any]:
        att_state, ffn_state = state or (None, None)
        x = self.ln0(x)
        change, v_first, att_state = self.att(self.ln1(x), v_first, att_state)
        x = x + change
        change, ffn_state = self.ffn(self.ln2(x), ffn_state)
        return x + change, v_first, (att_state, ffn_state)


class RWKV7Model(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(
        self, vocabulary: int, hidden: int, layers: int, inner: int | None = None, **sizes: int
    ) -> None:
        """`sizes` are arguments of `RWKV7TimeMix`."""
        super().__init__()
        self.emb = Embedding(vocabulary, hidden)
        self.blocks = LayerList([Block(hidden, i, layers, inner, **sizes) for i in range(layers)])
        self.ln_out = LayerNorm(hidden)
        self.head = Embedding(vocabulary, hidden)  # for its weight, which is [out, in]

    def forward(self, tokens: paddle.Tensor, state: Any = None) -> tuple[paddle.Tensor, Any]:
        x, v_first, after = self.emb(tokens), None, []
        for index, block in enumerate(self.blocks):
            x, v_first, own = block(x, v_first, state and state[index])
            after.append(own)
        return paddle.matmul(self.ln_out(x), self.head.weight, transpose_y=True), after


def read_checkpoint(path: Path) -> Weights:
    """PyTorch's restricted loader reads only tensors, and runs no code from the file."""
    try:
        import torch
    except ImportError:
        sys.exit('error: reading a .pth file needs PyTorch: pip install ".[torch]"')
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        sys.exit(f"error: {path} is damaged, or holds more than tensors")
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        sys.exit(f"error: {path} must hold tensors by name")
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}


def model_of(weights: Weights) -> RWKV7Model:
    """The sizes follow from the weights. It raises ValueError unless they are exactly a model's."""

    def shape(name: str) -> tuple[int, ...]:
        if name not in weights or weights[name].ndim != 2:
            raise ValueError(f"it has no matrix {name}")
        return weights[name].shape

    (vocabulary, hidden), (_, head_dim) = shape("emb.weight"), shape("blocks.0.att.r_k")
    layers = sum(name.endswith(".att.r_k") for name in weights)
    ranks = {
        argument: shape(f"blocks.{layers - 1}.att.{key}")[1]
        for argument, key in _RANKS.items()
        if key != "v1" or layers > 1
    }
    inner = shape("blocks.0.ffn.key.weight")[0]
    with paddle.LazyGuard():  # large orthogonal matrices take long to draw, and all are replaced
        model = RWKV7Model(vocabulary, hidden, layers, inner, head_dim=head_dim, **ranks)
    own = model.state_dict()
    if extra := sorted(set(weights) - {*own, *(f"blocks.0.att.v{i}" for i in range(3))}):
        raise ValueError(f"it has an unknown tensor {extra[0]}")
    for name, parameter in own.items():
        wanted = [size for size in parameter.shape if size != 1]
        if name not in weights or list(weights[name].squeeze().shape) != wanted:
            raise ValueError(f"it has no {name} of shape {list(parameter.shape)}")
        parameter.set_value(weights[name].reshape(parameter.shape))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with an RWKV-7 checkpoint.")
    parser.add_argument("checkpoint", type=Path, help="a .pth file of a World or G1 model")
    parser.add_argument("--prompt", default="The Eiffel Tower is in")
    parser.add_argument("--tokens", type=int, default=100, help="the most to add; default: 100")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest")
    arguments = parser.parse_args()

    paddle.set_device("cpu" if seqfuse.paddle_gpu_problem() else "gpu")
    try:
        model = model_of(read_checkpoint(arguments.checkpoint))
    except ValueError as error:
        sys.exit(f"error: {arguments.checkpoint} is no RWKV-7 checkpoint: {error}")
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    tokenizer = TRIE_TOKENIZER(resources.files("rwkv") / "rwkv_vocab_v20230424.txt")
    if (size := model.emb.weight.shape[0]) <= max(tokenizer.idx2token):
        sys.exit(f"error: the model has {size} tokens, too few for RWKV's World vocabulary")
    end, decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
    print(arguments.prompt, end="")
    prompt = tokenizer.encode(arguments.prompt) or [end]
    for token in generate(model, prompt, arguments.tokens, arguments.temperature):
        if token == end:
            break
        print(decoder.decode(tokenizer.idx2token.get(token, b"")), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
