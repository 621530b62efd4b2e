"""Small random models of the `transformers` types that use the gated delta rule or Mamba-2."""

import pytest
import runners

torch = runners.require_host("torch")
transformers = pytest.importorskip("transformers")

_SHARED = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "num_key_value_heads": 2,
}
_MLP = {"intermediate_size": 32}
_EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 2, "shared_expert_intermediate_size": 8}
_QWEN = {**_DELTA, "head_dim": 32}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
    "hc_count": 2,
    "hc_lowrank": 8,
}
_LATENT = {
    **_MLP,
    **_EXPERTS,
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_group": 1,
    "topk_group": 1,
    "mlp_layer_types": ["dense", "dense"],
}
_KDA = {"linear_head_dim": 16, "linear_num_heads": 2}
_NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 8,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 1,
    "eos_token_id": 1,
}
_HYBRID = {
    **_MLP,
    "layer_types": None,
    "num_key_value_heads": 2,
    "mamba_n_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
_MULTIPLIERS = {
    "ssm_in_multiplier": 1.3,
    "ssm_multipliers": [0.7, 1.2, 0.6, 1.5, 0.8],
    "ssm_out_multiplier": 0.9,
    "key_multiplier": 0.5,
}
SETTINGS = {
    "bamba": {**_HYBRID, "attn_layer_indices": [1]},
    "falcon_h1": {**_HYBRID, **_MULTIPLIERS, "mamba_d_ssm": 48, "mamba_n_groups": 2},
    "granitemoehybrid": {
        **_HYBRID,
        "layer_types": _SHARED["layer_types"],
        "num_local_experts": 0,
        "shared_intermediate_size": 16,
        "position_embedding_type": "rope",
    },
    "mamba2": {
        "layer_types": None,
        "num_heads": 4,
        "head_dim": 16,
        "state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "nemotron_h": {
        **_MLP,
        "layer_types": None,
        "num_hidden_layers": None,
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "num_key_value_heads": 2,
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 12,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "zamba2": {
        **_MLP,
        "layer_types": None,
        "layers_block_type": ["linear_attention", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "mamba_ngroups": 2,
        "chunk_size": 16,
        "adapter_rank": 4,
        "use_mem_rope": True,
    },
    "bailing_hybrid": {**_LATENT, "head_dim": 16, "num_local_experts": 2, "num_mtp_layers": 0},
    "glm5_next": {
        **_LATENT,
        **_KDA,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "qk_rope_head_dim": 0,
        "q_lora_rank": 8,
        "n_routed_experts": 2,
        "index_head_dim": 8,
        "index_n_heads": 2,
        "index_topk": 128,
        "index_kpool": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    },
    "kimi_linear": {**_LATENT, **_KDA, "num_local_experts": 2},
    "lara_mini": {
        **_QWEN,
        **_QWEN_EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
    },
    "olmo_hybrid": {**_DELTA, **_MLP},
    "qwen3_5": {**_QWEN, **_MLP},
    "qwen3_5_moe": {**_QWEN, **_QWEN_EXPERTS},
    "qwen3_next": {**_QWEN, **_MLP, **_QWEN_EXPERTS},
    "qwen4": {**_QWEN, **_MLP, **_INDEXER, "output_gate_type": "sigmoid"},
    "qwen4_exp": {**_QWEN, **_QWEN_EXPERTS, **_INDEXER, **_NGRAMS},
    "qwen4_moe": {**_QWEN, **_QWEN_EXPERTS, **_INDEXER},
}
_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
    "projection_intermediate_size": 16,
    "num_position_embeddings": 16,
}
IMAGE_TOKEN = 49


def small_config(kind, vision=False, **changes):
    """The language model's config, unless the type has only a multimodal model."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    settings = _SHARED | SETTINGS[kind] | changes
    for key in ("layer_types", "num_hidden_layers"):  # which some types work out themselves
        if settings[key] is None:
            del settings[key]
    if vision or kind == "glm5_next":
        parts = {"text_config": settings, "vision_config": _VISION}
        return transformers.AutoConfig.for_model(kind, **parts, image_token_id=IMAGE_TOKEN)
    text = f"{kind}_text"
    return transformers.AutoConfig.for_model(
        text if text in transformers.CONFIG_MAPPING else kind, **settings
    )


def small_model(kind, vision=False, **changes):
    """No weight is 0 or 1, and the heads remember from a few tokens to all."""
    config = small_config(kind, vision, **changes)
    multimodal = hasattr(config, "vision_config")
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                parameter.uniform_(-3, 0)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model


def linear_attention_of(model):
    return next(layer for layer in model.modules() if "conv_dim" in vars(layer))
