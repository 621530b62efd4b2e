"""`Mamba2` and the multi-input `Mamba3` against `mamba_ssm`'s own modules, which need a GPU."""

import pytest
import runners
from op_test import TOLERANCES, assert_close
from test_peers import mamba_ssm, untuned  # noqa: F401

torch = runners.require_host("torch")

from seqfuse.torch import nn  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.runners(hosts=["torch"], devices=["gpu"])]


@pytest.fixture
def load(eager, request):
    """Imports one of the peer's modules."""
    torch.manual_seed(0)
    return request.getfixturevalue("mamba_ssm").load


def assert_same_output(runner, ours, theirs, tolerance):
    """Ours runs in float32, on the weights and the input that the peer gets."""
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.mul_(1 + torch.randn_like(parameter) / 3)
        ours.load_state_dict(theirs.state_dict())
        u = torch.randn(2, 256, 256).to(theirs.in_proj.weight)
        assert_close(*runner.arrays([ours(u.float())[0], theirs(u).float()]), tolerance)


@pytest.mark.parametrize("is_outproj_norm", [False, True])
def test_multi_input_mamba3(eager, load, is_outproj_norm):
    module = load("modules.mamba3")
    if getattr(module, "mamba3_mimo_combined", None) is None:
        pytest.skip("mamba_ssm's TileLang kernels are not installed")
    activation = "heavy_tail" if hasattr(module, "heavy_tail_activation") else "softplus"
    options = {"is_mimo": True, "is_outproj_norm": is_outproj_norm, "chunk_size": 16}
    theirs = module.Mamba3(256, **options, device=eager.place, dtype=torch.bfloat16)
    ours = nn.Mamba3(256, **options, A_activation=activation, device=eager.place)
    assert_same_output(eager, ours, theirs, 2 * TOLERANCES["bfloat16"])  # several ops round in turn


@pytest.mark.parametrize(
    "options", [{"ngroups": 2}, {"d_ssm": 256, "D_has_hdim": True, "rmsnorm": False}], ids=str
)
def test_mamba2(eager, load, options):
    """Without `use_mem_eff_path` it needs only its Triton kernels, which multiply in TF32."""
    options = {**options, "use_mem_eff_path": False, "device": eager.place}
    theirs = load("modules.mamba2").Mamba2(256, **options)
    assert_same_output(eager, nn.Mamba2(256, **options), theirs, 2e-3)
