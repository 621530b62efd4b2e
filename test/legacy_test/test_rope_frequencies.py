"""test_rope_transformers.py checks every kind of scaling, and test_rope_configs.py every model."""

import numpy as np
import pytest

pytestmark = pytest.mark.runners(devices=["cpu"])


@pytest.mark.parametrize(
    ("base", "scaling", "expected_base"),
    [
        (None, None, 1e4),
        (None, {}, 1e4),
        (None, {"rope_type": "default", "rope_theta": 100, "factor": None}, 100),
        (None, {"rope_theta": 100, "rope_scaling": None}, 100),
        (None, {"rope_parameters": {"rope_theta": 100}}, 100),
        (None, {"type": "mrope", "mrope_section": [1, 1]}, 1e4),
        (16, {"rope_theta": 100}, 16),
    ],
)
def test_without_scaling(eager, base, scaling, expected_base):
    inv_freq, scale = eager.F.rope_frequencies(4, base, scaling)
    assert inv_freq.dtype == np.float64
    np.testing.assert_allclose(inv_freq, [1, expected_base**-0.5], rtol=1e-15)
    assert scale == 1


@pytest.mark.parametrize(
    ("scaling", "error", "message"),
    [
        ({"type": "ntk"}, ValueError, "unknown kind of scaling 'ntk'; known: default, "),
        ({"factor": 2}, ValueError, "needs the key 'rope_type'"),
        ({"type": "linear"}, ValueError, "'linear' scaling needs the key 'factor'"),
        ({"type": "linear", "factor": "2"}, TypeError, r"scaling\['factor'\] must be a number"),
        ({"type": "linear", "factor": 0}, ValueError, "must be positive and finite, but is 0"),
        ({"type": "dynamic", "factor": 2}, ValueError, "needs max_position_embeddings"),
        ({"type": "yarn", "factor": 2}, ValueError, "key 'original_max_position_embeddings'"),
        ({"type": "llama3", "factor": 2}, ValueError, "key 'low_freq_factor'"),
        ({"type": "longrope", "short_factor": [1, 1]}, ValueError, "key 'long_factor'"),
        ({"type": "longrope", "short_factor": [1]}, ValueError, "must have 2 values, but has 1"),
        ({"full_attention": {"rope_theta": 1}}, ValueError, "full_attention.*pass one of them"),
        ({"partial_rotary_factor": 2}, ValueError, "from 1 to 4 channels, but leaves 8"),
        ("linear", TypeError, "scaling must be a dict or None"),
    ],
)
def test_bad_scaling(eager, scaling, error, message):
    with pytest.raises(error, match=f"^rope_frequencies: .*{message}"):
        eager.F.rope_frequencies(4, scaling=scaling)


LINEAR = {"rope_type": "linear", "factor": 4}
LLAMA = {"model_type": "llama"}


@pytest.mark.parametrize(
    ("config", "channels", "base", "factor"),
    [
        ({"text_config": {"rope_parameters": {**LINEAR, "rope_theta": 1e6}}}, 16, 1e6, 4),
        ({"rotary_pct": 0.25, "rotary_emb_base": 40000}, 4, 4e4, 1),
        ({"rotary_dim": 8}, 8, 1e4, 1),
        ({"rope_pct": 0.5, "rope_theta": 100}, 8, 100, 1),
        ({"rotary_emb_fraction": 0.5, "rotary_emb_interleaved": True}, 8, 1e4, 1),
        ({"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}, 8, 1e4, 1),
        ({"qk_rope_head_dim": 16, "partial_rotary_factor": 0.5}, 16, 1e4, 1),
        ({"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}}, 16, 5e5, 1),
        ({"model_type": "llava", "text_config": LLAMA, "rope_theta": 7}, 16, 1e4, 1),
        ({"model_type": "qwen3_5", "text_config": {"rope_theta": 100}}, 4, 100, 1),
        ({"llm_config": {"model_type": "mixtral"}, "vision_config": {"rope_theta": 7}}, 16, 1e6, 1),
        ({"model_type": "pair", "encoder": LLAMA, "decoder": LLAMA}, 16, 1e4, 1),
        ({"model_type": "modernbert", "global_rope_theta": 9, "local_rope_theta": 9}, 16, 9, 1),
        ({"rope_theta": 100, "layer_rope_theta": [100, 0]}, 16, 100, 1),
        ({"rope_theta": 7, "rope_parameters": {"rope_theta": 100}}, 16, 100, 1),
        ({**LLAMA, "partial_rotary_factor": 1.0, "rotary_emb_base": 10000}, 16, 1e4, 1),
        ({"model_type": "phi3", "partial_rotary_factor": 0.75}, 12, 1e4, 1),
        ({"model_type": "gpt_neox", "rotary_emb_base": 9, "rope_theta": 9}, 4, 9, 1),
        ({**LLAMA, "alpha": 8, "type": "chat", "use_dynamic_ntk": False}, 16, 1e4, 1),
    ],
)
def test_spellings(eager, config, channels, base, factor):
    inv_freq, scale = eager.F.rope_frequencies(16, scaling=config)
    np.testing.assert_allclose(inv_freq * factor, base ** -(np.arange(0, channels, 2) / channels))
    assert scale == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_ratio": 500}, "unknown key 'rope_ratio'"),
        ({"use_dynamic_ntk": True}, "unknown key 'use_dynamic_ntk'"),
        ({"text_config": {"rotary_scaling_factor": 2}}, "text_config.*'rotary_scaling_factor'"),
        ({**LINEAR, "attn_factor": 2}, "unknown key 'attn_factor'"),
        ({"rope_scaling": {**LINEAR, "twist": 2}}, "unknown key 'twist'"),
        ({**LINEAR, "alpha": 2}, "'alpha' belongs to 'dynamic'"),
        ({"rope_theta": 1e6, "rope_local_base_freq": 1e4}, "rope_local_base_freq.*one layer's"),
        ({"global_rope_theta": 16e4, "local_rope_theta": 1e4}, "local_rope_theta"),
        ({"rope_local_base_freq": 1e4, "rope_scaling": LINEAR}, "'rope_local_base_freq' makes"),
        ({"rope_scaling": LINEAR, "rope_scaling_layers": [1]}, "'rope_scaling_layers' makes"),
        ({"rope_theta": 9, "per_layer_config": {"1": {"rope_theta": 8}}}, "'per_layer_config'"),
        ({"rope_theta": [100, 200]}, "rope_theta.*one layer's"),
        ({"rope_theta": 100, "attn_config": {"rope_theta": 200}}, "attn_config.rope_theta"),
        ({"rope_parameters": {"rope_theta": 9}, "rope_scaling": LINEAR}, "differ; keep one"),
        ({"model_type": "gemma3_text", "rope_scaling": LINEAR}, "'rope_parameters' of each type"),
        ({"model_type": "unheard_of"}, "'rope_theta' .* pass its base"),
        ({"model_type": "pair", "a": LLAMA, "b": {"rope_theta": 9}}, r"\['a', 'b'\]; pass one"),
        ({"rotary_dim": 8, "rotary_pct": 0.25}, "'rotary_dim'.* leaves 4 channels"),
        ({"qk_rope_head_dim": 64}, "'qk_rope_head_dim'.* from 1 to dim = 16, but is 64"),
        ({**LLAMA, "partial_rotary_factor": 0.5}, "'partial_rotary_factor', which .* 'llama'"),
        ({"text_config": {**LLAMA, "rotary_dim": 8}}, "text_config.*'rotary_dim', which"),
        ({"model_type": "gpt_neox", "rope_theta": 9}, "'rope_theta', which .* 'gpt_neox'"),
        ({"model_type": "gptj", "rope_scaling": LINEAR}, "'rope_scaling', which .* 'gptj'"),
        ({"rotary_pct": -1}, "'rotary_pct'.* must be positive"),
        ({"rope_theta": 100, "patch_size": 16}, "'patch_size'"),
    ],
)
def test_a_config_without_one_known_answer(eager, config, message):
    with pytest.raises(ValueError, match=f"^rope_frequencies: .*{message}"):
        eager.F.rope_frequencies(16, scaling=config)


def test_a_base_stands_in_for_a_missing_key(eager):
    inv_freq, _ = eager.F.rope_frequencies(4, 100, {"model_type": "unheard_of"})
    np.testing.assert_allclose(inv_freq, [1, 0.1])
