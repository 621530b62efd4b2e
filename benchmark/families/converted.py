"""Models of `transformers` with about 1B random weights, after `convert` and before it.

Before it they take whichever kernels `transformers` finds, so install those of PACKAGES.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import seqfuse

from .. import mamba_peer, measure
from ..row import Figures, speedup_cell

TITLE = "Converted models"
PACKAGES = [
    "torch",
    "transformers",
    "triton",
    "fla-core",
    "flash-qla",
    "tilelang",
    "mamba-ssm",
    "causal-conv1d",
]
TRIES_WINNERS = True

_LINEAR, _FULL = "linear_attention", "full_attention"
_VOCABULARY = 65536
_COMMON = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_THREE_TO_ONE = {"num_hidden_layers": 24, "layer_types": [*[_LINEAR] * 3, _FULL] * 6}
# The types' own head sizes and mixes of layers. Kimi Linear has no experts here.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5": (
        "qwen3_5_text",
        {
            **_THREE_TO_ONE,
            "hidden_size": 1536,
            "intermediate_size": 4608,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
        },
    ),
    "Kimi Linear": (
        "kimi_linear",
        {
            **_THREE_TO_ONE,
            "mlp_layer_types": ["dense"] * 24,
            "hidden_size": 1536,
            "intermediate_size": 4608,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "linear_num_heads": 16,
        },
    ),
    "Nemotron-H": (
        "nemotron_h",
        {
            "layers_block_type": [*[_LINEAR, "mlp"] * 5, _LINEAR, _FULL, "mlp"] * 4,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_attention_heads": 12,
            "num_key_value_heads": 4,
            "mamba_num_heads": 48,
        },
    ),
}
# The batch size and the length. Decoding adds one token to such a prompt.
WORK = {"Training": (4, 2048), "Prefill": (4, 2048), "Decoding": (64, 256)}
_ROUNDS, _CALLS = 5, 3


def model_of(kind: str, settings: dict[str, Any]) -> Any:
    import transformers

    with contextlib.suppress(ImportError):  # so that `transformers` finds its Triton kernels
        mamba_peer.load("ops.triton.ssd_combined")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**_COMMON, **settings})
    build: Any = transformers.AutoModelForCausalLM.from_config
    return build(config, dtype=torch.bfloat16)


def run_of(model: Any, work: str, tokens: torch.Tensor) -> Callable[[], object]:
    model.train(work == "Training")

    def train() -> object:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    if work == "Training":
        return train
    infer = torch.no_grad()(partial(model, use_cache=True, logits_to_keep=1))
    if work == "Prefill":
        return partial(infer, tokens)
    prompt = infer(tokens)
    cache = {name: prompt[name] for name in ("past_key_values", "cache_params") if name in prompt}
    return partial(infer, tokens[:, -1:], **cache)


def _cells(kind: str, settings: dict[str, Any], work: str) -> dict[str, str]:
    with torch.device("cuda"):
        models = {"after": seqfuse.convert(model_of(kind, settings))}
        models["before"] = model_of(kind, settings)
        tokens = torch.randint(_VOCABULARY, WORK[work])
    runs = {name: run_of(model, work, tokens) for name, model in models.items()}
    # cuDNN's attention plans anew for each length, which only the first contender would pay for.
    torch.backends.cuda.enable_cudnn_sdp(work != "Decoding")
    times = measure.wall_times(runs, _ROUNDS, _CALLS)
    count = len(tokens) if work == "Decoding" else tokens.numel()
    after, before = (count / each * 1e6 for each in times.values())
    return {
        "Tokens/s, converted": f"{after:,.0f}",
        "Tokens/s, before": f"{before:,.0f}",
        "Speed-up": speedup_cell(after / before),
    }


def warm_up() -> None:
    for kind, settings in MODELS.values():
        _warm_up(kind, settings)


def _warm_up(kind: str, settings: dict[str, Any]) -> None:
    """Runs the last four layers, with a vocabulary that takes little memory."""
    few = {
        name: value[-4:] if isinstance(value, list) else value for name, value in settings.items()
    }
    depth = {"num_hidden_layers": 4} if "num_hidden_layers" in settings else {}
    with torch.device("cuda"):
        model = model_of(kind, {**few, **depth, "vocab_size": 256})
    for work, shape in WORK.items():
        run_of(model, work, torch.randint(256, shape, device="cuda"))()


def rows() -> Iterator[Figures]:
    for work in WORK:
        for name, (kind, settings) in MODELS.items():
            yield Figures(f"Converted, {work.lower()}", name, partial(_cells, kind, settings, work))
