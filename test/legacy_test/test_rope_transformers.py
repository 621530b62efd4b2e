"""The rotary reference and ops against Hugging Face transformers."""

import copy

import numpy as np
import pytest
import runners
from op_test import assert_close, normal
from reference import rope

torch = runners.require_host("torch")
transformers = pytest.importorskip("transformers")

from transformers.models.gptj import modeling_gptj as gptj  # noqa: E402
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl  # noqa: E402
from transformers.models.qwen3 import modeling_qwen3 as qwen3  # noqa: E402
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl  # noqa: E402

from seqfuse.torch import functional as F  # noqa: E402

FLOAT32 = 1e-5  # transformers works out angles and norms in float32


def heads_first(array):
    return torch.tensor(array).transpose(1, 2)


def test_the_half_style_with_norms_is_qwen3s():
    q, k, weight = normal(2, 9, 4, 16), normal(2, 9, 2, 16), normal(16)
    positions = np.arange(18).reshape(2, 9)
    config = transformers.Qwen3Config(head_dim=16, rope_theta=500.0)
    tables = qwen3.Qwen3RotaryEmbedding(config)(torch.tensor(q), torch.tensor(positions))
    norm = qwen3.Qwen3RMSNorm(16).requires_grad_(False)
    norm.weight.copy_(torch.tensor(weight))
    theirs = qwen3.apply_rotary_pos_emb(norm(heads_first(q)), heads_first(k), *tables)
    ours, _ = rope.fused_rope(q, k, style="half", base=500, position_ids=positions, q_norm=weight)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected.transpose(1, 2).numpy(), FLOAT32)


def test_the_interleaved_style_is_gptjs():
    q = normal(1, 9, 4, 16)
    sin, cos = gptj.create_sinusoidal_positions(9, 16)[None].chunk(2, -1)
    theirs = gptj.apply_rotary_pos_emb(torch.tensor(q), sin, cos).numpy()
    assert_close(rope.fused_rope(q, style="interleaved")[0][0], theirs, FLOAT32)
    assert_close(rope.fused_rotary_position_embedding(q)[0][0], theirs, FLOAT32)


def test_mrope_is_qwen2_vls():
    q, positions, sections = normal(2, 5, 3, 16), np.arange(30).reshape(3, 2, 5), [2, 3, 3]
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    config = transformers.Qwen2VLTextConfig(
        hidden_size=48, num_attention_heads=3, rope_parameters=parameters
    )
    tables = qwen2_vl.Qwen2VLRotaryEmbedding(config)(torch.tensor(q), torch.tensor(positions))
    arguments = heads_first(q), heads_first(q), *tables
    if hasattr(qwen2_vl, "apply_multimodal_rotary_pos_emb"):
        theirs, _ = qwen2_vl.apply_multimodal_rotary_pos_emb(*arguments, sections)
    else:  # the tables have the sections applied
        theirs, _ = qwen2_vl.apply_rotary_pos_emb(*arguments)
    ours, _ = rope.fused_rope(q, style="half", position_ids=positions, mrope_sections=sections)
    assert_close(ours[0], theirs.transpose(1, 2).numpy(), FLOAT32)


@pytest.mark.parametrize("sections", [[4, 2, 2], [3, 3, 2]])
def test_interleaved_mrope_and_tables_with_a_batch_axis_are_qwen3_vls(sections):
    q, positions = normal(2, 5, 3, 16), np.arange(30).reshape(3, 2, 5)
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    config = transformers.Qwen3VLTextConfig(head_dim=16, rope_parameters=parameters)
    q, positions = torch.tensor(q), torch.tensor(positions)
    cos, sin = qwen3_vl.Qwen3VLTextRotaryEmbedding(config)(q, positions)
    theirs = qwen3_vl.apply_rotary_pos_emb(q, q, cos, sin, unsqueeze_dim=2)[0].numpy()
    options = {"position_ids": positions, "mrope_sections": sections, "mrope_interleaved": True}
    assert_close(F.fused_rope(q, style="half", **options)[0].numpy(), theirs, FLOAT32)
    by_tables = F.fused_rotary_position_embedding(q, sin=sin, cos=cos, use_neox_rotary_style=False)
    assert_close(by_tables[0].numpy(), theirs, FLOAT32)


class FusedAttention(qwen3.Qwen3Attention):
    def forward(self, hidden_states, **unused):
        config = self.config
        projections = self.q_proj, self.k_proj, self.v_proj
        heads = F.fused_qkv_rope(
            torch.cat([projection(hidden_states) for projection in projections], -1),
            config.num_attention_heads,
            config.num_key_value_heads,
            style="half",
            inv_freq=F.rope_frequencies(self.head_dim, scaling=config.rope_parameters)[0],
            q_norm=self.q_norm.weight,
            k_norm=self.k_norm.weight,
            norm_eps=config.rms_norm_eps,
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in heads), is_causal=True, enable_gqa=True
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


@pytest.mark.runners(hosts=["torch"])
def test_qwen3_trains_the_same_with_our_op(eager):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=200,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    theirs = transformers.Qwen3ForCausalLM(config).to(eager.place)
    for name, parameter in theirs.named_parameters():
        if "_norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.3)
    ours = copy.deepcopy(theirs)
    for layer in ours.model.layers:
        layer.self_attn.__class__ = FusedAttention

    tokens = torch.randint(200, (3, 50), device=eager.place)
    losses = [model(tokens, labels=tokens, use_cache=False).loss for model in (ours, theirs)]
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-6)
    for (name, actual), expected in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_close(eager.array(actual.grad), eager.array(expected.grad), 2 * FLOAT32, name)


LONGROPE = {"short_factor": np.linspace(1, 2, 32).tolist(), "long_factor": list(range(1, 33))}
TRAINED = {"original_max_position_embeddings": 4096}


@pytest.mark.parametrize("seq_len", [None, 100, 50_000])
@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        {"rope_type": "linear", "factor": 2, "partial_rotary_factor": 0.5},
        {"type": "dynamic", "factor": 2.0},
        {"type": "yarn", "factor": 8.0, **TRAINED, "finetuned": True},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": None, **TRAINED, "attention_factor": None},
        {"rope_type": "yarn", "factor": 8.0, **TRAINED, "truncate": False, "beta_fast": 16.0},
        {"type": "yarn", "factor": 40, **TRAINED, "mscale": 1.0, "mscale_all_dim": 0.707},
        {"type": "yarn", "factor": 8.0, **TRAINED, "attention_factor": 0.8, "beta_slow": 2},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            **TRAINED,
        },
        {"type": "longrope", **LONGROPE, **TRAINED},
        {"rope_type": "longrope", **LONGROPE, **TRAINED, "factor": 16.0},
        {"rope_type": "longrope", **LONGROPE, **TRAINED, "attention_factor": 1.1},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    ],
)
def test_frequencies(scaling, seq_len):
    model = {"head_dim": 64, "max_position_embeddings": 32768, "rope_theta": 5e5}
    config = transformers.LlamaConfig(**model, rope_scaling=dict(scaling))
    initialise = transformers.ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]]
    expected, expected_scale = initialise(config, seq_len=seq_len)
    lengths = {"max_position_embeddings": 32768, "seq_len": seq_len}
    for inv_freq, scale in (
        F.rope_frequencies(64, 5e5, scaling, **lengths),
        F.rope_frequencies(64, scaling=config.rope_parameters, **lengths),
        F.rope_frequencies(64, scaling={**model, "rope_scaling": scaling}, seq_len=seq_len),
        F.rope_frequencies(64, scaling=config.to_dict(), seq_len=seq_len),
    ):
        np.testing.assert_allclose(inv_freq, expected, rtol=2e-6)
        assert scale == pytest.approx(expected_scale, rel=1e-12)
