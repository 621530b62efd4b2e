"""examples/rwkv7.py, on checkpoints with random weights."""

import json

import numpy as np
import pytest
import runners
from processes import run

pytestmark = pytest.mark.slow
paddle, torch = runners.require_host("paddle"), runners.require_host("torch")
pytest.importorskip("rwkv")

from examples import rwkv7  # noqa: E402

TOKENS = np.random.default_rng(0).integers(50, size=40).tolist()
THEIRS = """
import json, sys
from rwkv.model import RWKV
logits, _ = RWKV(sys.argv[1], "cpu fp32").forward(json.loads(sys.argv[2]), None, full_output=True)
print(json.dumps(logits.tolist()))
"""


def checkpoint(vocabulary=50, layers=3):
    """In bfloat16 and with block 0's unused tensors, as the official ones are."""
    paddle.set_device("cpu")
    torch.manual_seed(0)
    model = rwkv7.RWKV7Model(vocabulary, 128, layers, 160, decay_rank=16, value_rank=8)
    weights = {
        name: (torch.tensor(x.numpy()) + torch.randn(x.shape) / 8).bfloat16()
        for name, x in model.state_dict().items()
    }
    return weights | {f"blocks.0.att.v{i}": torch.zeros(1, 1, 128) for i in range(3)}


def test_the_logits_equal_those_of_the_rwkv_package(tmp_path):
    torch.save(checkpoint(), tmp_path / "model.pth")
    output, _ = run("-c", THEIRS, tmp_path / "model", TOKENS, RWKV_V7_ON=1, RWKV_JIT_ON=0)
    expected = np.array(json.loads(output.splitlines()[-1]))
    model = rwkv7.model_of(rwkv7.read_checkpoint(tmp_path / "model.pth"))
    logits, state = model(paddle.to_tensor([TOKENS[:30]]))
    parts = [logits]
    for token in TOKENS[30:]:
        logits, state = model(paddle.to_tensor([[token]]), state)
        parts.append(logits)
    assert expected.std() > 1
    np.testing.assert_allclose(paddle.concat(parts, 1).numpy()[0], expected, rtol=0, atol=1e-4)


def test_it_generates_text(tmp_path):
    torch.save(checkpoint(65536, 1), tmp_path / "model.pth")
    output, _ = run(
        "-m", "examples.rwkv7", tmp_path / "model.pth", "--prompt", "é世", "--tokens", 9
    )
    assert output.startswith("é世")
    assert len(output) > 9


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_code_from_the_file_runs(tmp_path):
    torch.save({"emb.weight": Touches(tmp_path / "touched")}, tmp_path / "model.pth")
    with pytest.raises(SystemExit, match="is damaged, or holds more than tensors"):
        rwkv7.read_checkpoint(tmp_path / "model.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("keep", [0, 3, 100, 20000])
def test_a_file_that_is_cut_short(tmp_path, keep):
    path = tmp_path / "model.pth"
    torch.save(checkpoint(), path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(SystemExit, match=r"error: .*model\.pth"):
        rwkv7.read_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("blocks.0.att.r_k", np.zeros(3), "no matrix blocks.0.att.r_k"),
        ("blocks.1.ffn.value.weight", np.zeros((160, 128)), r"value.weight of shape \[128, 160\]"),
        ("blocks.1.ffn.s1", np.zeros(3), "unknown tensor blocks.1.ffn.s1"),
    ],
)
def test_other_models_are_refused(name, value, message):
    weights = {key: x.float().numpy() for key, x in checkpoint().items()}
    with pytest.raises(ValueError, match=message):
        rwkv7.model_of(weights | {name: value})
