"""examples/serve.py"""

import functools

import numpy as np
import pytest
import runners

paddle = runners.require_host("paddle")
pytest.importorskip("matplotlib")

from examples import serve  # noqa: E402
from examples.generate import generate  # noqa: E402

COUNT = 8
_TEXT, _OTHER = np.random.default_rng(0).integers(4, size=(2, 200)).tolist()
# The later ones end at, just after and long after a block that an earlier one has cached.
PROMPTS = [_TEXT, [1], _OTHER[:70], _TEXT[:128], _TEXT[:65], _TEXT[:128] + _OTHER[:9], [2, 3]]


@functools.cache
def model_and_texts(layer):
    """Its head scrambles the logits, so that the least fault in a state changes the text."""
    paddle.set_device("cpu")
    default = paddle.get_default_dtype()
    paddle.set_default_dtype("float64")
    try:
        model, random = serve.Model(layer, 4, 16), np.random.default_rng(1)
    finally:
        paddle.set_default_dtype(default)
    for name, parameter in model.named_parameters():
        values = random.standard_normal(parameter.shape) / 2
        if name.endswith(("A_log", "dt_bias", "w0")):
            values -= 2  # for a long memory
        parameter.set_value(values)
    model.head.register_forward_post_hook(lambda _, __, logits: (1e5 * logits).sin())
    return model, [list(generate(model, prompt, COUNT, 0)) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("drafts", "cached"),
    [(3, 8), *[pytest.param(*x, marks=pytest.mark.thorough) for x in [(0, 0), (3, 0), (0, 8)]]],
)
@pytest.mark.parametrize("layer", serve.LAYERS)
def test_each_text_is_that_of_the_request_alone(layer, drafts, cached):
    model, expected = model_and_texts(layer)
    paddle.set_device("cpu")
    engine = serve.Engine(model, 3, drafts, cached)
    assert engine.serve(PROMPTS, COUNT) == expected
    assert len({tuple(text) for text in expected}) == len(PROMPTS)
    assert bool(engine.counts["drafted tokens accepted"]) == bool(drafts)
    assert bool(engine.counts["drafted tokens rejected"]) == bool(drafts)
    assert engine.counts["tokens from the cache"] == (64 + 64 + 128 if cached else 0)


def test_the_cache_drops_its_oldest_prefix():
    model, expected = model_and_texts("gdn")
    paddle.set_device("cpu")
    engine = serve.Engine(model, cached=2)
    assert engine.serve(PROMPTS[:1], COUNT) == expected[:1]
    assert [len(prefix) for prefix in engine.cache] == [128, 192]
    with pytest.raises(ValueError, match="a prompt must have at least one token"):
        engine.serve([[]], COUNT)


@pytest.mark.thorough
def test_the_program_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["serve", "--steps", "2"])
    serve.main()
    output = capsys.readouterr().out
    assert output.count(" -> ") == 8
    assert "tokens from the cache" in output
