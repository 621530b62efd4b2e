"""Generates text with a Qwen3.5 checkpoint in Paddle, on `GatedDeltaNet` and `fused_rope`.

python -m examples.qwen3_5 "The capital of France is"
"""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import sys
import zlib  # noqa: F401  (loaded after Paddle 2.6, it crashes)
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
import paddle
import safetensors.numpy
from paddle import Tensor
from paddle.nn import Embedding, Layer, LayerList
from paddle.nn.functional import sigmoid, silu, softmax
from tokenizers import Tokenizer

import seqfuse
from seqfuse.incubate import nn
from seqfuse.incubate.nn import functional as F

from .generate import generate
from .llama import find_model

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"
Config = dict[str, Any]
State = tuple[Tensor, Tensor]  # an attention layer's keys and values, or a GatedDeltaNet's state

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "linear_conv_kernel_dim"),
    *("linear_num_key_heads", "linear_key_head_dim"),
    *("linear_num_value_heads", "linear_value_head_dim"),
)
# The keys that change the maths, with the values that this example implements. Any may be absent.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "quantization_config": (None,),
    "auto_map": (None,),  # the checkpoint brings its own code
}
UNUSED = ("visual.", "mtp.")  # the image encoder, and the head that drafts further tokens


class Linear(Layer):  # type: ignore[misc]
    """Its weight is [out, in], as in the checkpoint."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([outputs, inputs])

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)


class RMSNorm(Layer):  # type: ignore[misc]
    """Qwen3.5 stores the weight less 1."""

    def __init__(self, size: int, config: Config) -> None:
        super().__init__()
        self.weight, self.eps = self.create_parameter([size]), config["rms_norm_eps"]

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * (1 + self.weight)


class Attention(Layer):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, hidden, size = config, config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        self.q_proj = Linear(hidden, 2 * queries)  # each head's query, and then its gate
        self.k_proj, self.v_proj = Linear(hidden, keys), Linear(hidden, keys)
        self.q_norm, self.k_norm = RMSNorm(size, config), RMSNorm(size, config)
        self.o_proj = Linear(queries, hidden)

    def forward(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        (batch, count, _), size = x.shape, self.config["head_dim"]
        past = state[0].shape[1] if state else 0
        q, gate = self.q_proj(x).reshape([batch, count, -1, 2 * size]).split(2, -1)
        k, v = (proj(x).reshape([batch, count, -1, size]) for proj in (self.k_proj, self.v_proj))
        # A text token has one position on all three of M-RoPE's axes, so this is the plain form.
        inv_freq, scale = F.rope_frequencies(size, scaling=self.config, seq_len=past + count)
        q, k = F.fused_rope(
            q,
            k,
            style="half",
            inv_freq=inv_freq,
            scale=scale,
            offset=past,
            q_norm=1 + self.q_norm.weight,
            k_norm=1 + self.k_norm.weight,
            norm_eps=self.q_norm.eps,
        )
        if state:
            k, v = (paddle.concat(pair, 1) for pair in zip(state, (k, v), strict=True))
        state, groups = (k, v), self.config["num_key_value_heads"]

        # Each is [batch, key heads, queries for one key head or 1, tokens, head_dim].
        q, k, v = (
            t.reshape([batch, t.shape[1], groups, -1, size]).transpose([0, 2, 3, 1, 4])
            for t in (q, k, v)
        )
        future = paddle.triu(paddle.full([count, past + count], -np.inf), past + 1)
        scores = paddle.matmul(q, k, transpose_y=True) * size**-0.5 + future
        mixed = paddle.matmul(softmax(scores), v).transpose([0, 3, 1, 2, 4])
        return self.o_proj(mixed.flatten(2) * sigmoid(gate.flatten(2))), state


class MLP(Layer):  # type: ignore[misc]
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Linear(hidden, inner), Linear(hidden, inner)
        self.down_proj = Linear(inner, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Block(Layer):  # type: ignore[misc]
    def __init__(self, config: Config, layer_type: str) -> None:
        super().__init__()
        hidden, self.is_linear = config["hidden_size"], layer_type == "linear_attention"
        if self.is_linear:
            self.linear_attn = nn.GatedDeltaNet(
                hidden,
                expand_v=config["linear_value_head_dim"] / config["linear_key_head_dim"],
                head_dim=config["linear_key_head_dim"],
                num_heads=config["linear_num_key_heads"],
                num_v_heads=config["linear_num_value_heads"],
                conv_size=config["linear_conv_kernel_dim"],
                norm_eps=config["rms_norm_eps"],
            )
        else:
            self.self_attn = Attention(config)
        self.input_layernorm = RMSNorm(hidden, config)
        self.post_attention_layernorm = RMSNorm(hidden, config)
        self.mlp = MLP(hidden, config["intermediate_size"])

    def forward(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        mixer: Any = self.linear_attn if self.is_linear else self.self_attn
        y, after = mixer(self.input_layernorm(x), state)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x)), after


class Qwen3_5(Layer):  # type: ignore[misc]
    """The language model, in float32."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, hidden = config, config["hidden_size"]
        self.embed_tokens = Embedding(config["vocab_size"], hidden)
        self.layers = LayerList([Block(config, kind) for kind in config["layer_types"]])
        self.norm = RMSNorm(hidden, config)
        tied = config.get("tie_word_embeddings")
        self.lm_head = None if tied else Linear(hidden, config["vocab_size"])

    def forward(
        self, tokens: Tensor, states: list[State] | None = None
    ) -> tuple[Tensor, list[State]]:
        """The logits, and each block's state for the tokens that follow."""
        x, after = self.embed_tokens(tokens), []
        for block, state in itertools.zip_longest(self.layers, states or []):
            x, state = block(x, state)
            after.append(state)
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return paddle.matmul(self.norm(x), head.weight, transpose_y=True), after


def read_config(path: Path) -> Config:
    """The language model's config. It refuses a model that this example would get wrong."""
    try:
        whole = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    kind = whole.get("model_type") if isinstance(whole, dict) else None
    if kind not in ("qwen3_5", "qwen3_5_text"):
        raise ValueError(f"the model_type must be qwen3_5 or qwen3_5_text, but is {kind}")
    config: Config = {"rms_norm_eps": 1e-6, "model_type": "qwen3_5_text"}
    config |= whole.get("text_config", whole)
    if "tie_word_embeddings" in whole:
        config["tie_word_embeddings"] = whole["tie_word_embeddings"]
    for key in SIZES:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise ValueError(f"{key} must be a positive integer, but is {config.get(key)!r}")
    for part, (key, values) in itertools.product((whole, config), IMPLEMENTED.items()):
        if key in part and part[key] not in values:
            raise ValueError(f"{key} = {part[key]!r} is not implemented, only {values[0]!r}")
    period = config.get("full_attention_interval", 4)
    config["layer_types"] = config.get("layer_types") or [
        "linear_attention" if (index + 1) % period else "full_attention"
        for index in range(config["num_hidden_layers"])
    ]
    if others := set(config["layer_types"]) - {"linear_attention", "full_attention"}:
        raise ValueError(f"layer_types {sorted(others)} are not implemented")
    F.rope_frequencies(config["head_dim"], scaling=config)  # which raises for what it does not know
    return config


def load(folder: Path) -> Qwen3_5:
    for pattern in ("config.json", "*.safetensors"):
        if not any(folder.glob(pattern)):
            raise ValueError(f"{folder} has no {pattern}")
    with paddle.LazyGuard():  # all first values would be replaced
        model = Qwen3_5(read_config(folder / "config.json"))
    missing = dict(model.named_parameters())
    for path in folder.glob("*.safetensors"):
        for key, array in safetensors.numpy.load_file(path).items():
            name = key.removeprefix("model.").removeprefix("language_model.")
            if name.startswith(UNUSED) or (name == "lm_head.weight" and model.lm_head is None):
                continue
            if name not in missing or list(array.shape) != list(missing[name].shape):
                raise ValueError(f"the checkpoint's {key} does not fit its config.json")
            missing.pop(name).set_value(array.astype("float32"))
    if missing:
        raise ValueError(f"the checkpoint lacks {min(missing)}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with a Qwen3.5 model.")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a Hugging Face name")
    parser.add_argument("--tokens", type=int, default=30, help="the most tokens to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)  # Paddle turns it on, also for the download
    paddle.set_device("cpu" if seqfuse.paddle_gpu_problem() else "gpu")
    try:
        folder = find_model(arguments.model)
        if not (folder / "tokenizer.json").exists():
            raise ValueError(f"{folder} has no tokenizer.json")
        model = load(folder)
    except (TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt:
        sys.exit("error: the prompt is empty")
    ends = np.ravel(model.config.get("eos_token_id", []))
    tokens = generate(model, prompt, arguments.tokens, arguments.temperature)
    print(tokenizer.decode([*prompt, *itertools.takewhile(lambda x: x not in ends, tokens)]))


if __name__ == "__main__":
    main()
