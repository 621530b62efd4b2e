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

# The keys that change the maths, with the values that this example implements. Any may be absent.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "sliding_window": (None,),
    "attention_chunk_size": (None,),
    "per_layer_config": (None, {}),
    "quantization_config": (None,),
    "auto_map": (None,),  # the checkpoint brings its own code
}


def find_model(name: str) -> Path:
    """A local folder, or a download from the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    except (OSError, ValueError) as error:
        raise ValueError(f"'{name}' is no folder, and cannot be downloaded: {error}") from None


def read_config(path: Path) -> dict[str, Any]:
    """The config with its defaults. It refuses a model that this example would get wrong."""
    try:
        config: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    kind = config.get("model_type") if isinstance(config, dict) else None
    if kind not in ("llama", "qwen3"):
        raise ValueError(f"the model_type must be llama or qwen3, but is {kind}")
    for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"):
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise ValueError(f"{key} must be a positive integer, but is {config.get(key)!r}")
    if kind == "qwen3":
        config = {"head_dim": 128, "num_key_value_heads": 32, "sliding_window": 4096, **config}
        first = config.get("max_window_layers", 28)
        if not config.get("use_sliding_window") or first >= config["num_hidden_layers"]:
            config["sliding_window"] = None
    for key, values in IMPLEMENTED.items():
        if key in config and config[key] not in values:
            raise ValueError(f"{key} = {config[key]!r} is not implemented, only {values[0]!r}")
    if others := set(config.get("layer_types") or ()) - {"full_attention"}:
        raise ValueError(f"layer_types {sorted(others)} are not implemented, only full_attention")
    return config


def weight_names(config: dict[str, Any]) -> set[str]:
    """What a checkpoint with this config holds, without the prefix "model."."""
    attention = [f"self_attn.{part}_proj" for part in "qkvo"]
    mlp = [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    norms = ["input_layernorm", "post_attention_layernorm"]
    if config["model_type"] == "qwen3":
        norms += ["self_attn.q_norm", "self_attn.k_norm"]
    names = [f"{name}.weight" for name in (*attention, *mlp, *norms)]
    for key, linears in (("attention_bias", attention), ("mlp_bias", mlp)):
        names += [f"{name}.bias" for name in linears if config.get(key)]
    layers = {f"layers.{i}.{name}" for i in range(config["num_hidden_layers"]) for name in names}
    return layers | {"embed_tokens.weight", "norm.weight", "lm_head.weight"}


class Llama:
    """Runs Llama and Qwen3 checkpoints in float32."""

    def __init__(self, folder: Path) -> None:
        for pattern in ("config.json", "tokenizer.json", "*.safetensors"):
            if not any(folder.glob(pattern)):
                raise ValueError(f"{folder} has no {pattern}")
        self.config = read_config(folder / "config.json")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.heads = self.config["num_attention_heads"]
        self.kv_heads = self.config.get("num_key_value_heads") or self.heads
        self.head_dim = self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        self.eps = self.config.get("rms_norm_eps", 1e-6)
        if 2 * len(F.rope_frequencies(self.head_dim, scaling=self.config)[0]) != self.head_dim:
            raise ValueError("a partial_rotary_factor below 1 is not implemented")

        arrays = {}
        for path in folder.glob("*.safetensors"):
            for name, array in safetensors.numpy.load_file(path).items():
                if not name.endswith("rotary_emb.inv_freq"):  # which old checkpoints hold
                    arrays[name.removeprefix("model.")] = array
        if self.config.get("tie_word_embeddings") and "embed_tokens.weight" in arrays:
            arrays.setdefault("lm_head.weight", arrays["embed_tokens.weight"])
        if odd := sorted(arrays.keys() ^ weight_names(self.config)):
            verb = "has" if odd[0] in arrays else "lacks"
            raise ValueError(f"the checkpoint {verb} {odd[0]}, and so does not fit its config.json")
        for name in [name for name in arrays if ".q_proj." in name]:
            parts = [arrays.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            arrays[name.replace("q_proj", "qkv_proj")] = np.concatenate(parts)
        self.weights = {
            name: paddle.to_tensor(array.astype("float32")) for name, array in arrays.items()
        }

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
    except (TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
    prompt = model.tokenizer.encode(arguments.prompt).ids
    if not prompt:
        sys.exit("error: the prompt is empty")
    print(model.tokenizer.decode([*prompt, *model.generate(prompt, arguments.tokens)]))


if __name__ == "__main__":
    main()
