"""Generates text with a Llama-style model in Paddle, whose attention runs on `fused_qkv_rope`.

python examples/llama.py "The capital of France is"
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
import zlib  # noqa: F401  (loaded after Paddle 2.6, it crashes)
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
import paddle
import safetensors.numpy
from paddle.nn.functional import silu, softmax
from tokenizers import Tokenizer

import seqfuse
from seqfuse.incubate.nn import functional as F

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Cache = dict[int, tuple[paddle.Tensor, paddle.Tensor]]  # each layer's keys and values


def find_model(name: str) -> Path:
    """A local folder, or a download from the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    except (OSError, ValueError) as error:
        raise ValueError(f"'{name}' is no folder, and cannot be downloaded: {error}") from None


class Llama:
    """Runs Llama and Qwen3 checkpoints in float32."""

    def __init__(self, folder: Path) -> None:
        for pattern in ("config.json", "tokenizer.json", "*.safetensors"):
            if not any(folder.glob(pattern)):
                raise ValueError(f"{folder} has no {pattern}")
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
        if self.config.get("model_type") not in ("llama", "qwen3"):
            kind = self.config.get("model_type")
            raise ValueError(f"the model_type must be llama or qwen3, but is {kind}")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.heads = self.config["num_attention_heads"]
        self.kv_heads = self.config.get("num_key_value_heads") or self.heads
        self.head_dim = self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        self.eps = self.config.get("rms_norm_eps", 1e-6)

        arrays = {}
        for path in folder.glob("*.safetensors"):
            arrays.update(safetensors.numpy.load_file(path))
        for name in [name for name in arrays if ".q_proj." in name]:
            parts = [arrays.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            arrays[name.replace("q_proj", "qkv_proj")] = np.concatenate(parts)
        self.weights = {
            name.removeprefix("model."): paddle.to_tensor(array.astype("float32"))
            for name, array in arrays.items()
        }
        self.weights.setdefault("lm_head.weight", self.weights["embed_tokens.weight"])

    def linear(self, name: str, x: paddle.Tensor) -> paddle.Tensor:
        y = paddle.matmul(x, self.weights[f"{name}.weight"], transpose_y=True)
        return y + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else y

    def norm(self, name: str, x: paddle.Tensor) -> paddle.Tensor:
        inverse = paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        return x * inverse * self.weights[f"{name}.weight"]

    def attention(self, layer: int, x: paddle.Tensor, cache: Cache) -> paddle.Tensor:
        name, count = f"layers.{layer}.self_attn", x.shape[1]
        past = cache[layer][0].shape[1] if layer in cache else 0
        inv_freq, scale = F.rope_frequencies(
            self.head_dim, scaling=self.config, seq_len=past + count
        )
        q, k, v = F.fused_qkv_rope(
            self.linear(f"{name}.qkv_proj", x),
            self.heads,
            self.kv_heads,
            style="half",
            inv_freq=inv_freq,
            scale=scale,
            offset=past,
            q_norm=self.weights.get(f"{name}.q_norm.weight"),
            k_norm=self.weights.get(f"{name}.k_norm.weight"),
            norm_eps=self.eps,
        )
        if past:
            k, v = (paddle.concat(pair, 1) for pair in zip(cache[layer], (k, v), strict=True))
        cache[layer] = k, v

        # Each is [kv_heads, queries for one key head or 1, tokens, head_dim].
        q, k, v = (
            t.reshape([t.shape[1], self.kv_heads, -1, self.head_dim]).transpose([1, 2, 0, 3])
            for t in (q, k, v)
        )
        future = paddle.triu(paddle.full([count, past + count], -np.inf), past + 1)
        scores = paddle.matmul(q, k, transpose_y=True) * self.head_dim**-0.5 + future
        mixed = paddle.matmul(softmax(scores), v).transpose([2, 0, 1, 3])
        return self.linear(f"{name}.o_proj", mixed.reshape([1, count, -1]))

    def logits(self, tokens: list[int], cache: Cache) -> paddle.Tensor:
        """[len(tokens), vocabulary], for tokens that follow those in the cache."""
        x = paddle.gather(self.weights["embed_tokens.weight"], paddle.to_tensor(tokens))[None]
        for layer in range(self.config["num_hidden_layers"]):
            name = f"layers.{layer}"
            x = x + self.attention(layer, self.norm(f"{name}.input_layernorm", x), cache)
            h = self.norm(f"{name}.post_attention_layernorm", x)
            h = silu(self.linear(f"{name}.mlp.gate_proj", h)) * self.linear(
                f"{name}.mlp.up_proj", h
            )
            x = x + self.linear(f"{name}.mlp.down_proj", h)
        return self.linear("lm_head", self.norm("norm", x))[0]

    def generate(self, tokens: list[int], limit: int) -> Iterator[int]:
        """The most likely token each time, until the end of the text or the limit."""
        cache: Cache = {}
        for _ in range(limit):
            tokens = [int(self.logits(tokens, cache)[-1].argmax())]
            if tokens[0] in np.ravel(self.config.get("eos_token_id", [])):
                return
            yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with a Llama-style model.")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a Hugging Face name")
    parser.add_argument("--tokens", type=int, default=30, help="the most tokens to generate")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)  # Paddle turns it on, also for the download
    paddle.set_device("cpu" if seqfuse.paddle_gpu_problem() else "gpu")
    try:
        model = Llama(find_model(arguments.model))
    except ValueError as error:
        sys.exit(f"error: {error}")
    prompt = model.tokenizer.encode(arguments.prompt).ids
    if not prompt:
        sys.exit("error: the prompt is empty")
    print(model.tokenizer.decode([*prompt, *model.generate(prompt, arguments.tokens)]))


if __name__ == "__main__":
    main()
