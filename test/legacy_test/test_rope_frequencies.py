"""test_rope_transformers.py checks the values of every kind of scaling."""

import numpy as np
import pytest

pytestmark = pytest.mark.runners(devices=["cpu"])


@pytest.mark.parametrize(
    ("base", "scaling", "expected_base"),
    [
        (None, None, 1e4),
        (None, {}, 1e4),
        (None, {"rope_type": "default", "rope_theta": 100, "factor": None}, 100),
        (None, {"rope_theta": 100, "rope_scaling": None}, 100),
        (None, {"rope_parameters": {"rope_theta": 100}}, 100),
        (None, {"type": "mrope", "mrope_section": [1, 1]}, 1e4),
        (16, {"rope_theta": 100}, 16),
    ],
)
def test_without_scaling(eager, base, scaling, expected_base):
    inv_freq, scale = eager.F.rope_frequencies(4, base, scaling)
    assert inv_freq.dtype == np.float64
    np.testing.assert_allclose(inv_freq, [1, expected_base**-0.5], rtol=1e-15)
    assert scale == 1


@pytest.mark.parametrize(
    ("scaling", "error", "message"),
    [
        ({"type": "ntk"}, ValueError, "unknown kind of scaling 'ntk'; known: default, "),
        ({"factor": 2}, ValueError, "needs the key 'rope_type'"),
        ({"type": "linear"}, ValueError, "'linear' scaling needs the key 'factor'"),
        ({"type": "linear", "factor": "2"}, TypeError, r"scaling\['factor'\] must be a number"),
        ({"type": "linear", "factor": 0}, ValueError, "must be positive and finite, but is 0"),
        ({"type": "dynamic", "factor": 2}, ValueError, "needs max_position_embeddings"),
        ({"type": "yarn", "factor": 2}, ValueError, "key 'original_max_position_embeddings'"),
        ({"type": "llama3", "factor": 2}, ValueError, "key 'low_freq_factor'"),
        ({"type": "longrope", "short_factor": [1, 1]}, ValueError, "key 'long_factor'"),
        ({"type": "longrope", "short_factor": [1]}, ValueError, "must have 2 values, but has 1"),
        ({"full_attention": {"rope_theta": 1}}, ValueError, "full_attention.*pass one of them"),
        ({"partial_rotary_factor": 2}, ValueError, "from 1 to 4 channels, but leaves 8"),
        ("linear", TypeError, "scaling must be a dict or None"),
    ],
)
def test_bad_scaling(eager, scaling, error, message):
    with pytest.raises(error, match=f"^rope_frequencies: .*{message}"):
        eager.F.rope_frequencies(4, scaling=scaling)
