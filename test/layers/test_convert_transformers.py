"""seqfuse.convert and seqfuse.revert on the models of `transformers`."""

import copy
import functools
import io
import logging
import pickle
import sys
from pathlib import Path

import pytest
from processes import run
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
from transformers_models import (
    IMAGE_TOKEN,
    SETTINGS,
    linear_attention_of,
    small_model,
    torch,
    transformers,
)

import seqfuse
from seqfuse.torch._transformers import DELTA_TYPES, MAMBA2_TYPES

pytestmark = pytest.mark.runners(hosts=["torch"], modes=["eager"])
each_type = pytest.mark.parametrize("kind", [*DELTA_TYPES, *MAMBA2_TYPES])
both_rules = pytest.mark.parametrize("kind", ["qwen3_5", "kimi_linear"])
each_family = pytest.mark.parametrize("kind", ["qwen3_5", "kimi_linear", "granitemoehybrid"])


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_every_model_type_with_one_of_the_recurrences_is_covered():
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    sources = {path.parent.name: path.read_bytes() for path in files}
    for kinds, marks in [
        (DELTA_TYPES, (b"gated_delta_rule(", b"kimi_delta_attention(")),
        (MAMBA2_TYPES, (b"mamba_chunk_scan_combined", b"segment_sum(")),
    ]:
        found = {kind for kind, text in sources.items() if any(map(text.__contains__, marks))}
        assert found == kinds.keys() & transformers.CONFIG_MAPPING.keys()
    assert SETTINGS.keys() == DELTA_TYPES.keys() | MAMBA2_TYPES.keys()


def test_converting_another_model_does_not_import_transformers():
    program = "import sys, torch, seqfuse; seqfuse.convert(torch.nn.GRU(2, 2)); print(*sys.modules)"
    assert "transformers" not in run("-c", program)[0].split()


@each_type
def test_logits_gradients_and_generation(eager, kind, caplog):
    with caplog.at_level(logging.WARNING, "seqfuse"):
        ours, theirs = pair(eager, kind)
    assert [record.message for record in caplog.records if record.name == "seqfuse"] == []
    for inputs in (batch(eager, 70), batch(eager, padding="left"), batch(eager, padding="right")):
        assert_same(trained(ours, inputs), trained(theirs, inputs))
    for inputs in (batch(eager, 2), batch(eager, padding="left")):
        assert_same_generation(ours, theirs, inputs)

    with Calls() as calls:
        ours.generate(**batch(eager), max_new_tokens=2)
    wanted = {"causal_conv1d", "causal_conv1d_pool_step", "fused_gated_rms_norm"}
    if kind in DELTA_TYPES:
        wanted |= {"gated_delta_rule", "gated_delta_rule_pool_step"}
    else:
        wanted |= {"fused_mamba2_scan", "fused_mamba2_pool_step"}
    if kind == "falcon_h1":  # whose scan applies the gate
        wanted.remove("fused_gated_rms_norm")
    if kind not in ("glm5_next", "kimi_linear", "mamba2", "nemotron_h"):
        wanted.add("fused_rotary_position_embedding")
    assert calls.ours() == wanted
    with Calls() as calls:
        theirs(**batch(eager))
    assert calls.ours() == set()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("glm5_next", {"linear_lower_bound": None}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False, "linear_conv_kernel_dim": 8}),
        ("qwen3_next", {"linear_num_key_heads": 4, "linear_conv_kernel_dim": 1}),
    ],
)
def test_other_settings(eager, kind, changes):
    ours, theirs = pair(eager, kind, **changes)
    assert_same(trained(ours, batch(eager)), trained(theirs, batch(eager)))
    assert_same_generation(ours, theirs, batch(eager))


@pytest.mark.parametrize("kind", ["qwen3_5", "glm5_next"])
def test_an_image(eager, kind):
    ours, theirs = pair(eager, kind, vision=True)
    assert any("visual" in name for name in converted(ours))
    inputs = batch(eager)
    inputs["input_ids"][0, 2:8] = IMAGE_TOKEN
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 6]], device=eager.place)
    inputs["pixel_values"] = torch.randn(24, 24, device=eager.place)
    assert_same(trained(ours, inputs), trained(theirs, inputs))


@each_type
@pytest.mark.parametrize("way", ["autocast", "from_pretrained"])
def test_bfloat16_is_as_close_to_float32_as_the_original(eager, kind, way, tmp_path):
    """Now and then one token's rounding dominates a batch's error, so the median batch counts."""

    def results(model):
        for seed in range(3):
            inputs = batch(eager, padding="left", seed=seed)
            logits, *grads = trained(model, inputs).values()
            with torch.no_grad():
                tokens, mask = inputs.values()
                _, cache = continued(model, tokens, attention_mask=mask)
                step, _ = continued(model, tokens[:, -1:], cache)
            yield logits, step, torch.cat([grad.flatten() for grad in grads])

    theirs = small_model(kind).to(eager.place)
    exact = list(results(theirs))
    if way == "from_pretrained":  # which leaves some weights in float32
        theirs.save_pretrained(tmp_path)
        theirs = type(theirs).from_pretrained(tmp_path, dtype=torch.bfloat16).to(eager.place)
    ours = seqfuse.convert(copy.deepcopy(theirs))
    with torch.autocast(eager.place, torch.bfloat16, enabled=way == "autocast"):
        actual, wanted = list(results(ours)), list(results(theirs))
    assert [x.dtype for x in actual[0]] == [x.dtype for x in wanted[0]]
    ratios = [
        [((x - z).norm() / (y - z).norm()).item() for x, y, z in zip(*batches, strict=True)]
        for batches in zip(actual, wanted, exact, strict=True)
    ]
    assert torch.tensor(ratios).median(0).values.max() <= 1.5


@each_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(eager, kind, reentrant):
    ours, theirs = pair(eager, kind)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = batch(eager, padding="left")
    assert_same(trained(ours, inputs), trained(theirs, inputs))


@each_family
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_kinds_of_generation(eager, kind, options):
    assert_same_generation(*pair(eager, kind), batch(eager, padding="left"), **options)


@each_family
def test_speculative_decoding_rolls_the_cache_back(eager, kind):
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot roll a recurrent state back")
    tokens = torch.arange(2, 50, device=eager.place).repeat(1, 2)  # so each lookup has a match
    assert_same_generation(*pair(eager, kind), {"input_ids": tokens}, prompt_lookup_num_tokens=3)


@each_family
@pytest.mark.parametrize("grad", [False, True])
def test_the_two_models_can_take_turns_on_one_cache(eager, kind, grad):
    ours, theirs = pair(eager, kind)
    tokens, cache, logits = batch(eager, 20)["input_ids"], None, []
    with torch.set_grad_enabled(grad):
        for turn, piece in enumerate(tokens.split([1, 2, 1, 1, 7, 1, 2, 1, 1, 3], 1)):
            output = (theirs if turn % 4 == 3 else ours)(piece, past_key_values=cache)
            cache = output.past_key_values
            logits.append(output.logits)
        whole = theirs(tokens)
    assert_same(torch.cat(logits, 1), whole.logits)
    for name in ("conv_states", "recurrent_states"):
        assert_same(*(getattr(x.layers[0], name) for x in (cache, whole.past_key_values)))
    counts = (vars(x.layers[0]) for x in (cache, whole.past_key_values))
    assert len({int(each.get("cumulative_length_linear", 0)) for each in counts}) == 1


@both_rules
def test_a_packed_batch_equals_its_sequences(eager, kind):
    ours, theirs = pair(eager, kind)
    x = torch.randn(1, 12, 32, device=eager.place)
    packing = {"cu_seq_lens_q": torch.tensor([0, 2, 12], device=eager.place)}
    expected = torch.cat([linear_attention_of(theirs)(part) for part in x.split([2, 10], 1)], 1)
    cache = transformers.DynamicCache(config=ours.config)
    for each in (None, cache):
        assert_same(linear_attention_of(ours)(x, each, **packing), expected)
    with pytest.raises(ValueError, match="packed sequences need an empty cache"):
        linear_attention_of(ours)(x, cache, **packing)
    with pytest.raises(ValueError, match="need cu_seq_lens_q besides seq_idx"):
        linear_attention_of(ours)(x, seq_idx=torch.zeros(1, 12, dtype=torch.int32))


@each_family
def test_it_keeps_what_the_model_holds_and_reverts(eager, kind, tmp_path):
    model, inputs = small_model(kind).to(eager.place), batch(eager)
    expected, seen = trained(model, inputs), []
    parameters, keys, text = list(model.parameters()), list(model.state_dict()), repr(model)
    classes = [type(layer) for layer in model.modules()]
    for name, layer in linear_attention_of(model).named_modules():
        layer.register_forward_hook(lambda _, x, y, name=name: seen.append((name, y.shape)))
    model(**inputs)
    hooked = sorted(seen)
    seen.clear()

    assert_same(trained(seqfuse.convert(model), inputs), expected)
    assert sorted(seen) == hooked
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(eager.place)
    assert converted(loaded) == []
    assert loaded(**inputs).logits.flatten(0, 1).equal(expected["logits"])

    seqfuse.revert(model)
    assert [id(type(layer)) for layer in model.modules()] == list(map(id, classes))
    assert model(**inputs).logits.flatten(0, 1).equal(expected["logits"])


@each_family
def test_copies_stay_converted(eager, kind):
    ours, _ = pair(eager, kind)
    torch.save(ours, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), saved):
        assert converted(twin) == converted(ours) != []
        assert twin(**batch(eager)).logits.equal(ours(**batch(eager)).logits)
        assert converted(seqfuse.revert(twin)) == []


@pytest.mark.slow
def test_a_pickle_loads_in_a_new_process(tmp_path):
    torch.save(seqfuse.convert(linear_attention_of(small_model("qwen3_5"))), tmp_path / "layer.pt")
    program = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False).norm))"
    assert "seqfuse" in run("-c", program, tmp_path / "layer.pt")[0]


@each_family
def test_offloading_after_converting(eager, kind):
    accelerate = pytest.importorskip("accelerate")
    ours, theirs = pair(eager, kind)
    accelerate.cpu_offload(ours, eager.place)
    assert_same_generation(ours, theirs, batch(eager))
    assert all(parameter.is_meta for parameter in linear_attention_of(ours).parameters())


@each_family
def test_torch_compile(eager, kind):
    from torch._dynamo.backends.debugging import aot_eager

    ours, theirs = pair(eager, kind)
    graphs = []
    torch.compiler.reset()

    def backend(graph, examples):
        graphs.append(graph.code)
        return aot_eager(graph, examples)

    ours.forward = torch.compile(ours.forward, backend=backend, fullgraph=True)
    inputs = batch(eager, padding="left") | {"use_cache": False}
    assert_same(trained(ours, inputs), trained(theirs, inputs))
    scan = "gated_delta_rule" if kind in DELTA_TYPES else "fused_mamba2_scan"
    assert f"seqfuse.{scan}" in graphs[0]
    assert ("seqfuse.fused_rotary" in graphs[0]) == (kind != "kimi_linear")

    tokens, cache = inputs["input_ids"], transformers.StaticCache(ours.config, max_cache_len=16)
    with torch.no_grad():
        theirs(tokens[:, :8], past_key_values=cache)
        steps = [ours(token, past_key_values=cache).logits for token in tokens[:, 8:].split(1, 1)]
    assert_same(torch.cat(steps, 1), theirs(tokens).logits[:, 8:])
    assert "pool_step" in graphs[-1]


def test_a_step_copies_nothing(eager):
    layer = linear_attention_of(model := pair(eager, "qwen3_5")[0])
    x, cache = (
        torch.randn(2, 1, 32, device=eager.place),
        transformers.DynamicCache(config=model.config),
    )
    with torch.no_grad():
        layer(x, cache)
        layer(x, cache)
        with Calls() as calls:
            layer(x, cache)
    views = ("view", "slice", "split", "squeeze", "::t")
    work = [name for name in calls.names if not any(view in name for view in views)]
    others = [name for name in work if name != "aten::add_.Tensor"]  # the cache counts its tokens
    assert others.count("aten::mm") == 5
    assert len(others) == 5 + len(calls.ours()) == 8


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return 2 * function(*arguments, **options)

    return wrapper


@pytest.mark.parametrize(
    ("kind", "target", "left", "reason"),
    [
        ("qwen3_5", "Qwen3_5GatedDeltaNet.forward", "linear_attn", "Qwen3_5GatedDeltaNet.forward"),
        ("qwen3_5", "causal_conv1d_fn", "linear_attn", "causal_conv1d_fn"),
        ("qwen3_5", "l2norm", "linear_attn", "l2norm"),
        ("qwen3_5", "Qwen3_5RMSNormGated.forward", "linear_attn.norm", "RMSNormGated.forward"),
        ("qwen3_5", "rotate_half", "self_attn", "rotate_half"),
        ("kimi_linear", "KimiLinearForgetGate.forward", "0.self_attn", "KimiLinearForgetGate"),
        ("bamba", "BambaMixer.forward", "mamba", "Mamba2Mixer.forward"),
        ("bamba", "segment_sum", "mamba", "segment_sum"),
        ("bamba", "BambaRMSNormGated.forward", "mamba.norm", "Mamba2RMSNormGated.forward"),
    ],
)
def test_other_code_is_left_alone(eager, kind, target, left, reason, caplog, monkeypatch):
    usual, theirs = pair(eager, kind)
    module = sys.modules[type(theirs).__module__]
    function = functools.reduce(getattr, target.split("."), module)
    monkeypatch.setattr(f"{module.__name__}.{target}", doubled(function))
    ours = seqfuse.convert(copy.deepcopy(theirs))
    assert converted(ours) == [name for name in converted(usual) if not name.endswith(left)]
    assert f"alone: the code of `{reason}" in caplog.text
    assert_same(ours(**batch(eager)).logits, theirs(**batch(eager)).logits)
    assert converted(seqfuse.revert(usual)) == []


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "gelu"}, "its activation is 'gelu'"),
        ({"linear_conv_kernel_dim": 9}, "its convolution spans 9 tokens"),
    ],
)
def test_settings_without_a_kernel_are_left_alone(eager, changes, reason, caplog):
    ours, theirs = pair(eager, "qwen3_5", **changes)
    assert f"linear_attn (Qwen3_5GatedDeltaNet) alone: {reason}" in caplog.text
    assert_same_generation(ours, theirs, batch(eager))


def test_a_subclass_is_converted_unless_it_has_its_own_forward(eager, caplog):
    layers = torch.nn.ModuleList(linear_attention_of(small_model("qwen3_5")) for _ in range(2)).to(
        eager.place
    )
    base, x = type(layers[0]), torch.randn(2, 5, 32, device=eager.place)
    layers[0].__class__ = type("Plain", (base,), {"__module__": __name__})
    layers[1].__class__ = type("Own", (base,), {"forward": doubled(base.forward)})
    expected = [layer(x) for layer in layers]
    seqfuse.convert(layers)
    assert "(Own) alone: its class has its own `forward`" in caplog.text
    for layer, y, runs_ours in zip(layers, expected, (True, False), strict=True):
        with Calls() as calls:
            assert_same(layer(x), y)
        assert ("gated_delta_rule" in calls.ours()) == runs_ours
