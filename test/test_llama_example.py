"""examples/llama.py against transformers, on a model that is downloaded."""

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
