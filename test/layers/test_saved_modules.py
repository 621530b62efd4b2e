"""A PyTorch layer that one release pickled whole must load in every later one."""

import pytest
import runners
from processes import ROOT

torch = runners.require_host("torch")


@pytest.mark.parametrize("family", ["rnn", "mixers"])
def test_layers_that_version_0_1_pickled(family):
    saved = torch.load(ROOT / f"test/data/saved_0.1_torch/{family}.pt", weights_only=False)
    for layer, expected in zip(saved["layers"], saved["outputs"], strict=True):
        layer.float().load_state_dict(layer.state_dict())
        torch.testing.assert_close(layer(saved["x"]), expected)
        assert type(layer).__name__ in repr(layer)
        before = [parameter.clone() for parameter in layer.parameters()]
        layer.reset_parameters()
        assert not any(map(torch.equal, before, layer.parameters()))
