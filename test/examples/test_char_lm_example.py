"""examples/char_lm.py"""

import numpy as np
import pytest
import runners
from processes import run

pytestmark = pytest.mark.slow
paddle = runners.require_host("paddle")
pytest.importorskip("matplotlib")

from examples import char_lm  # noqa: E402
from seqfuse.incubate import nn  # noqa: E402

SMALL = ("--steps", 60, "--hidden", 64, "--batch-size", 8, "--seq-len", 16)


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_the_loss_follows_that_of_paddles_own_layer(cell):
    paddle.set_device("cpu")
    tokens = np.frombuffer(char_lm.read_text(None).encode("ascii", "ignore"), np.uint8).astype(
        "int64"
    )
    ours, theirs = (char_lm.CharModel(getattr(each, cell), 128, 64, 2) for each in (nn, paddle.nn))
    assert ours.set_state_dict(theirs.state_dict()) == ([], [])
    actual, expected = (list(char_lm.train(model, tokens, 100, 16, 32)) for model in (ours, theirs))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert actual[-1] < 0.7 * actual[0]


@pytest.mark.parametrize(
    ("model", "encoding"), [("lstm", "utf-8-sig"), ("rwkv7", "utf-16"), ("mamba3", "utf-8")]
)
def test_it_learns_a_users_file(tmp_path, model, encoding):
    text, plot = tmp_path / "text.txt", tmp_path / "loss.png"
    text.write_bytes(("é世 ab\r\n" * 100).encode(encoding))
    output, _ = run(
        "-m", "examples.char_lm", "--text", text, "--plot", plot, "--model", model, *SMALL
    )
    assert output.count("é世 ab\n") > 40
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"), [(b"ab", "has 2 characters"), (b"caf\xe9", "as UTF-8")]
)
def test_a_bad_file(tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    assert message in run("-m", "examples.char_lm", "--text", tmp_path / "text.txt", fails=True)[1]
