"""Trains a character-level language model in Paddle, plots its loss and samples text from it.

python -m examples.char_lm --text my_book.txt
"""

from __future__ import annotations

import argparse
import codecs
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import paddle
from matplotlib.figure import Figure
from numpy.typing import NDArray
from tqdm import tqdm

import seqfuse
from seqfuse.incubate import nn

from .generate import generate
from .mamba3 import Mamba3Model
from .rwkv7 import RWKV7Model


class CharModel(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, recurrent: Any, vocabulary: int, hidden: int, layers: int) -> None:
        """`recurrent` is an LSTM or GRU class: SeqFuse's or Paddle's."""
        super().__init__()
        self.embedding = paddle.nn.Embedding(vocabulary, hidden)
        self.recurrent = recurrent(hidden, hidden, layers)
        self.head = paddle.nn.Linear(hidden, vocabulary)

    def forward(self, tokens: paddle.Tensor, state: Any = None) -> tuple[paddle.Tensor, Any]:
        features, state = self.recurrent(self.embedding(tokens), state)
        return self.head(features), state


MODELS: dict[str, Any] = {
    "lstm": partial(CharModel, nn.LSTM),
    "gru": partial(CharModel, nn.GRU),
    "rwkv7": RWKV7Model,
    "mamba3": Mamba3Model,
}


def read_text(path: Path | None) -> str:
    """By default Python's language reference, which comes with Python under the PSF licence."""
    if path is None:
        return "\n".join(topics.values())
    try:
        is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"error: {path} must be saved as UTF-8: {error}")


def train(
    model: paddle.nn.Layer, tokens: NDArray[np.int64], steps: int, batch_size: int, seq_len: int
) -> Iterator[float]:
    """Yields each step's loss, on random pieces of the text."""
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.Adam(3e-3, parameters=model.parameters(), grad_clip=clip)
    random = np.random.default_rng(0)
    for _ in range(steps):
        starts = random.integers(len(tokens) - seq_len, size=(batch_size, 1))
        batch = paddle.to_tensor(tokens[starts + np.arange(seq_len + 1)])
        loss = paddle.nn.functional.cross_entropy(model(batch[:, :-1])[0], batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield float(loss)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a character-level language model.")
    parser.add_argument("--text", type=Path, help="a text file; by default Python's reference")
    parser.add_argument("--model", choices=MODELS, default="lstm", type=str.lower)
    sizes = {"steps": 300, "batch-size": 32, "seq-len": 64, "hidden": 256, "layers": 1}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), help="default: loss.png")
    arguments = parser.parse_args()

    text = read_text(arguments.text)
    if len(text) <= arguments.seq_len:
        sys.exit(f"error: the text has {len(text)} characters, and needs more than --seq-len")
    if arguments.plot.suffix not in (".png", ".svg", ".pdf") or not arguments.plot.parent.is_dir():
        sys.exit("error: --plot must name a .png, .svg or .pdf file in a folder that exists")
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    paddle.set_device("cpu" if seqfuse.paddle_gpu_problem() else "gpu")
    paddle.seed(0)
    try:
        model = MODELS[arguments.model](len(codes), arguments.hidden, arguments.layers)
    except ValueError as error:
        sys.exit(f"error: --hidden does not suit this model: {error}")

    losses = []
    steps = train(model, tokens, arguments.steps, arguments.batch_size, arguments.seq_len)
    for loss in (bar := tqdm(steps, paddle.get_device(), arguments.steps)):
        losses.append(loss)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    axes = (figure := Figure()).subplots()
    axes.plot(losses)
    axes.set(xlabel="step", ylabel="loss, in nats per character")
    figure.savefig(arguments.plot)
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}; see {arguments.plot}\n")
    prompt = tokens[:20].tolist()
    print("".join(chr(codes[token]) for token in [*prompt, *generate(model, prompt, 400, 0.7)]))


if __name__ == "__main__":
    main()
