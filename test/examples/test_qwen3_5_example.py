"""examples/qwen3_5.py against transformers, on small random checkpoints."""

import json

import numpy as np
import pytest
import runners
from layers.transformers_models import small_model, torch
from processes import run

paddle = runners.require_host("paddle")

import safetensors.numpy  # noqa: E402
import tokenizers  # noqa: E402

from examples import qwen3_5  # noqa: E402

TOKENS = np.random.default_rng(0).integers(1, 40, (2, 80))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(autouse=True)
def on_the_cpu():
    paddle.set_device("cpu")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | changes))


def check_logits(folder, theirs):
    expected = theirs(torch.tensor(TOKENS)).logits.detach().numpy()
    model, state, pieces = qwen3_5.load(folder), None, []
    for tokens in np.split(TOKENS, [70, 71, 72], 1):
        logits, state = model(paddle.to_tensor(tokens), state)
        pieces.append(logits.numpy())
    np.testing.assert_allclose(np.concatenate(pieces, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True, "rope_parameters": YARN}])
def test_a_language_model(tmp_path, changes):
    theirs = small_model("qwen3_5", **changes)
    theirs.save_pretrained(tmp_path)
    check_logits(tmp_path, theirs)


def test_a_multimodal_model_in_shards_of_bfloat16(tmp_path):
    rope = {"rope_theta": 1e7, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    changes = {"num_hidden_layers": 4, "layer_types": None, "rope_parameters": rope}
    theirs = small_model("qwen3_5", vision=True, **changes)
    theirs.bfloat16().save_pretrained(tmp_path, max_shard_size="40KB")
    safetensors.numpy.save_file({"mtp.norm.weight": np.ones(32)}, tmp_path / "mtp.safetensors")
    text_config = json.loads((tmp_path / "config.json").read_bytes())["text_config"]
    edit_config(tmp_path, text_config=text_config | {"layer_types": None})
    check_logits(tmp_path, type(theirs).from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.slow
def test_the_greedy_text_matches(tmp_path):
    theirs = small_model("qwen3_5")
    theirs.save_pretrained(tmp_path)
    _, errors = run("-m", "examples.qwen3_5", "--model", tmp_path, fails=True)
    assert errors.endswith(f"error: {tmp_path} has no tokenizer.json\n")

    words = {f"w{index}": index for index in range(50)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tokens = theirs.generate(torch.tensor([[5, 9, 3]]), max_new_tokens=12, do_sample=False)[0]
    end = int(tokens[-1])
    edit_config(tmp_path, eos_token_id=end)
    output, _ = run("-m", "examples.qwen3_5", "w5 w9 w3", "--tokens", 20, "--model", tmp_path)
    assert output == tokenizer.decode(tokens.tolist()[: tokens.tolist().index(end, 3)]) + "\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3_5_moe"}, "the model_type must be qwen3_5"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not implemented"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"head_dim": None}, "head_dim must be a positive integer"),
        ({"rope_ratio": 2}, "rope_ratio"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types"),
        ({"linear_conv_kernel_dim": 3}, r"conv1d\.weight does not fit"),
        ({"layer_types": ["linear_attention", *["full_attention"] * 2]}, r"lacks layers\.2"),
    ],
)
def test_what_it_would_get_wrong_is_refused(tmp_path, changes, message):
    small_model("qwen3_5").save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        qwen3_5.load(tmp_path)
