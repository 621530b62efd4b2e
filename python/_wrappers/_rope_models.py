"""What a config.json leaves to its model's code in `transformers`, by `model_type`.

The names lack any suffix "_text", since a text config may be flat or go by its parent's name.
"""


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _by_name(groups: dict[float, str]) -> dict[str, float]:
    return {name: value for value, names in groups.items() for name in names.split()}


# Older files may omit the base. For a type that is not here, that is an error.
BASES = _by_name(
    {
        1e4: """aria chameleon codegen cohere2 deepseek_v2 deepseek_v3 esm falcon gemma gemma2 glm
            glm4 glm4v gpt_neox gpt_neox_japanese gptj granite idefics llama mimi mistral moshi
            olmo olmo2 persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe roformer stablelm
            starcoder2""",
        5e5: "llama4 mllama_text_model qwen3_vl qwen3_vl_moe",
        1e6: "emu3_text_model lfm2 mixtral qwen2_5_vl qwen2_vl",
    }
)

# The share of a head that rotates, where the config has no key for it.
PARTIAL_FACTORS = _by_name(
    {
        0.25: """gpt_neox jev minicpm_ocr minicpmv4_6 minicpmv4_7 qwen3_5 qwen3_5_moe qwen3_next
            stablelm""",
        0.5: """bamba dots3_note_audio_encoder fuyu glm glm4 glm4_moe glm4v_moe glmasr_encoder
            nemotron persimmon phi recurrent_gemma""",
        0.9: "moonshine",
        1.0: "minimax_m3_vl",  # whatever its rotary_dim says
        4.0: "efficientloftr",
    }
)

# For each key that only some types read, those types.
READERS = {
    "compress_rope_theta": _names("deepseek_v4"),
    "global_rope_theta": _names("modernbert modernbert-decoder"),
    "layer_rope_theta": _names("granite_swa granitemoe_swa muse_glimmer muse_spark"),
    "local_rope_theta": _names("modernbert modernbert-decoder"),
    "partial_rotary_factor": PARTIAL_FACTORS.keys()
    | _names(
        """deepseek_v4 diffusion_gemma dots3_note glm46v glm4_moe_lite glm4v glm_image glm_ocr glmga
        gpt_neox_japanese laguna mellum mimo_v2_flash minimax_m2 moonshine_streaming musicflamingo
        nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp
        nemotron3_diarization_audio neomme param2moe phi3 phi4_multimodal qwen4 qwen4_exp qwen4_moe
        sarvam_moe solar_open step3p5 step3p7 zaya"""
    ),
    "partial_rotary_factors": _names("step3p5 step3p7"),
    "qk_rope_head_dim": _names("axk1 deepseek_v2 deepseek_v3 deepseek_v4 longcat_flash youtu"),
    "rotary_dim": _names("codegen gptj minimax_m2 minimax_m3_vl"),
    "rotary_emb_base": _names("gpt_neox gpt_neox_japanese"),
    "rotary_embedding_base": _names("seamless_m4t wav2vec2-bert wav2vec2-conformer"),
    "rotary_pct": _names("gpt_neox gpt_neox_japanese"),
}

# The usual keys that a type ignores at the top level of its config.
IGNORED = {
    **dict.fromkeys(_names("bamba laguna mellum zaya"), _names("partial_rotary_factor")),
    "esm": _names("rope_parameters rope_scaling"),
    **dict.fromkeys(READERS["rotary_pct"], _names("partial_rotary_factor rope_theta")),
    **dict.fromkeys(
        _names("codegen gptj roformer"), _names("rope_parameters rope_scaling rope_theta")
    ),
}

# These fill in their text_config, whatever its own model_type would.
TEXT_DEFAULTS: dict[str, dict[str, object]] = {
    "glmasr": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "voxtral": {"rope_theta": 1e8},
}

# Without `rope_parameters` or `rope_scaling`, these take a whole set of their own.
WITH_OWN_PARAMETERS = _names(
    """apertus apertus1p5 cosmos3_edge cwm gpt_oss higgs_audio_v2 ministral3 mistral4
    moonshine_streaming muse_spark nemotron3_5_transcribe_asr_audio
    nemotron3_5_transcribe_word_timestamp openai_privacy_filter"""
)

# These misread or ignore the old spelling.
WITHOUT_ROPE_SCALING = _names("cohere2_moe mistral4")

# Each type of layer has its own embedding, even where the config states only one.
PER_LAYER = _names(
    """beam deepseek_v4 diffusion_gemma dory dots3_note embedding_gemma2 gemma3 gemma3n gemma4
    gemma4_unified gemma4_unified_assistant laguna lfm3 lfm3_vl liquid_codec_decoder
    liquid_codec_encoder mellum mimo_v2_flash modernbert modernbert-decoder modernvbert neomme olmo3
    pe_audio pe_audio_video pe_video shieldgemma2 step3p5 t5gemma2 t5gemma2_decoder t5gemma2_encoder
    ultrabert ultravbert zaya"""
)

# These do something that no key states.
UNSUPPORTED = {
    "blt": "has an embedding for each of its parts; pass the config of one of them",
    "ernie4_5_vl_moe": "reorders its frequencies; pass its 'rope_parameters' for the usual order",
    "mistral_large4": "learns a factor for each frequency; pass its 'rope_parameters', and "
    "multiply inv_freq by exp(alpha) from the checkpoint",
}
