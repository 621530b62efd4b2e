"""examples/llama.py against transformers, on a model that is downloaded."""

import json

import numpy as np
import pytest
import runners
from processes import run

pytestmark = pytest.mark.slow
paddle = runners.require_host("paddle")
torch = runners.require_host("torch")
transformers = pytest.importorskip("transformers")

from examples import llama  # noqa: E402

PROMPT = "The three laws of thermodynamics say that"


@pytest.fixture(scope="module")
def folder():
    return llama.find_model(llama.DEFAULT_MODEL)


def check_logits(folder, tokens):
    paddle.set_device("cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(torch.tensor([tokens])).logits[0].detach().numpy()
    model, cache = llama.Llama(folder), {}
    pieces = [model.logits(piece, cache).numpy() for piece in (tokens[:4], tokens[4:5], tokens[5:])]
    np.testing.assert_allclose(np.concatenate(pieces), expected, atol=1e-3, rtol=0)
    return theirs


def test_the_logits_and_the_greedy_text_match(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode(PROMPT)
    theirs = check_logits(folder, tokens)
    continued = theirs.generate(torch.tensor([tokens]), max_new_tokens=20, do_sample=False)[0]
    output, _ = run("examples/llama.py", PROMPT, "--tokens", 20, "--model", folder)
    assert output == tokenizer.decode(continued, skip_special_tokens=True) + "\n"


def test_a_folder_with_a_sharded_qwen3_and_yarn(folder, tmp_path):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        attention_bias=True,
        initializer_range=0.3,
        max_position_embeddings=64,
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    )
    transformers.Qwen3ForCausalLM(config).save_pretrained(tmp_path, max_shard_size="30KB")
    (tmp_path / "tokenizer.json").symlink_to(folder / "tokenizer.json")
    check_logits(tmp_path, list(range(30)))


def test_a_folder_without_a_model(tmp_path):
    _, errors = run("examples/llama.py", "--model", tmp_path, fails=True)
    assert errors.endswith(f"error: {tmp_path} has no config.json\n")


def save_small(kind, folder, path, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **heads, initializer_range=0.3, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model.save_pretrained(path)
    (path / "tokenizer.json").symlink_to(folder / "tokenizer.json")


def edit_config(path, without=(), **changes):
    config = json.loads((path / "config.json").read_bytes())
    kept = {key: value for key, value in config.items() if key not in without}
    (path / "config.json").write_text(json.dumps(kept | changes))


@pytest.mark.parametrize(
    ("kind", "options", "without"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True, "hidden_act": "swish"}, []),
        ("llama", {"tie_word_embeddings": True}, ["rope_parameters", "head_dim", "hidden_act"]),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4}, ["head_dim"]),
    ],
)
def test_settings_that_are_implemented(folder, tmp_path, kind, options, without):
    save_small(kind, folder, tmp_path, **options)
    edit_config(tmp_path, without)
    check_logits(tmp_path, list(range(12)))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu' is not implemented"),
        ("llama", {"sliding_window": 4}, "sliding_window = 4 is not"),
        ("llama", {"attention_chunk_size": 4}, "attention_chunk_size"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_ratio": 2}, "rope_ratio"),
        ("llama", {"num_attention_heads": None}, "num_attention_heads must be a positive"),
        ("llama", {"mlp_bias": True}, "lacks layers.0.mlp.down_proj.bias"),
        ("llama", {"num_hidden_layers": 1}, "has layers.1"),
        ("llama", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ("qwen3", {"model_type": "llama"}, "has layers.0.self_attn.k_norm"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "sliding_window = 4 is not",
        ),
    ],
)
def test_settings_that_are_not_implemented_are_refused(folder, tmp_path, kind, changes, message):
    save_small(kind, folder, tmp_path, tie_word_embeddings=True)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        llama.Llama(tmp_path)
