"""What is particular to converting the Mamba-2 models of `transformers`."""

import copy

import pytest
from transformers_checks import (
    Calls,
    assert_same,
    assert_same_generation,
    batch,
    continued,
    converted,
    pair,
    trained,
)
from transformers_models import linear_attention_of, small_config, small_model, torch, transformers

import seqfuse
from seqfuse.torch._transformers import MAMBA2_TYPES

pytestmark = pytest.mark.runners(hosts=["torch"], modes=["eager"])
each_type = pytest.mark.parametrize("kind", MAMBA2_TYPES)
LIMITS = {"time_step_limit": (0.1, 0.3)}


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bamba", {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False}),
        ("falcon_h1", {**LIMITS, "mamba_proj_bias": True, "projectors_bias": True}),
        (
            "granitemoehybrid",
            {"position_embedding_type": None, "mamba_d_conv": 2, "num_local_experts": 2},
        ),
        ("mamba2", {**LIMITS, "n_groups": 4, "use_bias": True, "conv_kernel": 8}),
        ("nemotron_h", {**LIMITS, "use_conv_bias": False}),
        ("zamba2", {"time_step_min": 0.2, "time_step_max": 0.3, "use_mem_rope": False}),
    ],
)
def test_other_settings(eager, kind, changes):
    ours, theirs = pair(eager, kind, **changes)
    inputs = batch(eager, padding="left")
    assert_same_generation(ours, theirs, inputs)
    inputs["attention_mask"][0, 4:7] = 0  # over which the state decays
    assert_same(trained(ours.train(), inputs), trained(theirs.train(), inputs))


@pytest.mark.parametrize("before", [False, True])
def test_falcon_h1s_norm(eager, before):
    """Older versions drop an axis of a single token in this norm, so theirs runs with no cache."""
    ours, theirs = pair(eager, "falcon_h1", mamba_rms_norm=True, mamba_norm_before_gate=before)
    inputs = batch(eager, padding="left")
    assert_same(trained(ours, inputs), trained(theirs, inputs))
    theirs.generation_config.use_cache = False
    assert_same_generation(ours, theirs, inputs)


@each_type
def test_beam_search_and_gradient_checkpointing(eager, kind):
    ours, theirs = pair(eager, kind)
    inputs = batch(eager, padding="left")
    assert_same_generation(ours, theirs, inputs, num_beams=2)
    ours.train().gradient_checkpointing_enable()
    assert_same(trained(ours, inputs), trained(theirs, inputs))


@each_type
def test_a_cache_goes_on_by_several_tokens_in_either_model(eager, kind):
    ours, theirs = pair(eager, kind)
    pieces, results = batch(eager, 20)["input_ids"].split([1, 2, 1, 7, 1, 5, 1, 2], 1), []
    for models in ([ours, ours, ours, ours, theirs, theirs, ours, ours], [theirs] * 8):
        cache, logits = None, []
        for model, piece in zip(models, pieces, strict=True):
            with torch.no_grad():
                piece_logits, cache = continued(model, piece, cache)
            logits.append(piece_logits)
        results.append(torch.cat(logits, 1))
    assert_same(*results)


def test_speculative_decoding_limits_the_same_steps(eager):
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot roll a recurrent state back")
    tokens = torch.arange(2, 50, device=eager.place).repeat(1, 2)
    models = pair(eager, "falcon_h1", **LIMITS)
    assert_same_generation(*models, {"input_ids": tokens}, prompt_lookup_num_tokens=3)


@each_type
@pytest.mark.parametrize("key", ["seq_idx", "cu_seq_lens_q"])
def test_packed_rows_equal_their_sequences(eager, kind, key):
    """The first row ends in a sequence that is shorter than the convolution."""
    ours, theirs = pair(eager, kind)
    layer, original = linear_attention_of(ours), linear_attention_of(theirs)
    x = torch.randn(2, 9, 32, device=eager.place, requires_grad=True)
    packing = {
        "seq_idx": [[0] * 7 + [1] * 2, [1] * 1 + [2] * 8],
        "cu_seq_lens_q": [0, 7, 9, 10, 18],
    }
    packing = {key: torch.tensor(packing[key], dtype=torch.int32, device=eager.place)}
    sequences = x.view(1, 18, 32).split([7, 2, 1, 8], 1)
    expected = torch.cat([original(each) for each in sequences], 1).view(x.shape)
    y = layer(x, **packing)
    assert_same(y, expected)
    assert_same(*(torch.autograd.grad(each, x, x)[0] for each in (y, expected)))

    cache, token = transformers.DynamicCache(config=ours.config), x[:, :2]
    with torch.no_grad():
        assert_same(layer(x, cache, **packing), expected)
        longer = [torch.cat([sequences[2 * row + 1], token[row, None]], 1) for row in range(2)]
        assert_same(layer(token, cache), torch.cat([original(each)[:, -2:] for each in longer]))
    with pytest.raises(ValueError, match="packed sequences need an empty cache"):
        layer(x, cache, **packing)


@pytest.mark.parametrize(
    ("key", "compiled"),
    [
        ("seq_idx", False),
        pytest.param("seq_idx", True, marks=pytest.mark.thorough),
        pytest.param("cu_seq_lens_q", True, marks=pytest.mark.thorough),
    ],
)
def test_a_model_trains_on_a_flattening_collators_batch(eager, key, compiled):
    """The backbone, since in older versions the language model does not pass `seq_idx` on."""
    ours, theirs = (model.backbone for model in pair(eager, "mamba2"))
    samples = [{"input_ids": [3, 9, 4, 7, 20]}, {"input_ids": [8, 5, 31]}]
    options = {"return_seq_idx": True, "return_flash_attn_kwargs": True}
    inputs = transformers.DataCollatorWithFlattening(**options)(samples)
    tokens, packing = (inputs[name].to(eager.place) for name in ("input_ids", key))
    if compiled:
        torch.compiler.reset()
        ours.compile(backend="aot_eager", fullgraph=key != "seq_idx")
    y = ours.train()(tokens, **{key: packing})[0]
    expected = torch.cat([theirs(each)[0] for each in tokens.split([5, 3], 1)], 1)
    assert_same(y, expected)
    for each in (y, expected):
        each.logsumexp(-1).sum().backward()
    assert_same(*(linear_attention_of(model).A_log.grad for model in (ours, theirs)))


def test_a_norm_that_ignores_the_groups_is_reported_once(eager, caplog):
    ours, _ = pair(eager, "mamba2", n_groups=2)
    x = torch.ones(64, device=eager.place)
    x[:32] = 100
    norm = linear_attention_of(ours).norm
    ignores_groups = (norm(x, x) / norm.weight)[-1] < 0.5
    assert caplog.text.count("normalises its 2 groups as one") == int(ignores_groups)


def test_the_norm_without_a_gate(eager):
    ours, theirs = (linear_attention_of(model).norm for model in pair(eager, "zamba2"))
    x = torch.randn(2, 3, 64, device=eager.place)
    assert_same(ours(x), theirs(x))


def test_a_layer_that_is_left_alone_calls_its_converted_norm(eager, caplog):
    theirs = small_model("mamba2", hidden_act="gelu").to(eager.place, torch.float16)
    ours = seqfuse.convert(copy.deepcopy(theirs))
    assert "mixer (Mamba2Mixer) alone: its activation is 'gelu'" in caplog.text
    with Calls() as calls:
        logits = ours(**batch(eager)).logits
    assert calls.ours() == {"fused_gated_rms_norm"}
    assert_same(logits, theirs(**batch(eager)).logits, 2e-3)


def test_the_audio_encoder_of_nemotrons_speech_model(eager):
    kind = "nemotron3_5_transcribe_asr_audio"
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=1)
    theirs = transformers.AutoModel.from_config(config).to(eager.place).eval()
    ours = seqfuse.convert(copy.deepcopy(theirs))
    assert converted(ours) == ["layers.0.self_attn"]
    x = torch.randn(2, 9, 32, device=eager.place)
    attention = [model.layers[0].self_attn for model in (ours, theirs)]
    tables = theirs.rotary_emb(x, torch.arange(9, device=eager.place)[None])
    assert_same(*(layer(x, tables)[0] for layer in attention))


def test_a_nemotron_h_inside_a_multimodal_model(eager):
    if "nemotron_h_omni" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no nemotron_h_omni")
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "nemotron_h_omni",
        text_config=small_config("nemotron_h"),
        vision_config={**vision, "video_temporal_patch_size": 2},
        vision_hidden_size=16,
        projector_hidden_size=16,
        image_token_id=49,
    )
    theirs = transformers.AutoModelForImageTextToText.from_config(config).to(eager.place).eval()
    ours = seqfuse.convert(copy.deepcopy(theirs))
    assert any(name.endswith("layers.0.mixer") for name in converted(ours))
    assert_same_generation(ours, theirs, batch(eager, padding="left"))
