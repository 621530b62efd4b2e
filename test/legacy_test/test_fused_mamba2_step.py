"""fused_mamba2_step, with a state of its own and with a pool."""

from dataclasses import replace

import mamba2_cases
import pytest
from mamba2_cases import cut, step_case
from mamba_test import StepTest, each_dtype, torch_kernels, zeros
from reference import mamba2

pytestmark = pytest.mark.brief
OP = "fused_mamba2_step"
FLAT = step_case((3, 1, 2, 64, 128), True, dt_limit=(0.05, 0.3))


class TestFusedMamba2Step(StepTest):
    op = OP
    reference = staticmethod(mamba2.fused_mamba2_step)
    random_case = staticmethod(mamba2_cases.random_step_case)
    autocasts, states = tuple("xBCz"), ("state", 1)
    cases = {
        "flat": replace(FLAT, inputs=cut(FLAT.inputs, 0)),
        "with_axis": step_case(
            (2, 1, 4, 5, 7), True, 2, without=["D", "z", "dt_bias"], dt_softplus=False
        ),
    }
    make_case, cut = staticmethod(step_case), staticmethod(cut)
    tokens, state = mamba2_cases.TOKENS, ("state",)

    def scan(self, F, **arguments):
        return F.fused_mamba2_scan(**arguments, return_final_states=True)


TEST = TestFusedMamba2Step()


@each_dtype
@torch_kernels
@pytest.mark.parametrize("wide_D", [False, True], ids=["D_by_head", "D_by_channel"])
@pytest.mark.parametrize(
    "dims", [(4, 4), (64, 64), (80, 128), (64, 256), (256, 36), (130, 200), (264, 260)], ids=str
)
def test_whole_and_partial_tiles(eager, dims, wide_D, dtype):
    case = step_case((2, 1, 4, *dims), True, 2, wide_D=wide_D, dt_limit=(0.05, 0.3))
    TEST.check(eager, dtype, replace(case, dtypes=dict.fromkeys(["A", "D", "dt_bias"], "state")))
    TEST.check_pools(eager, dtype, dims, wide_D=wide_D)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"x": zeros(2, 2, 4, 6)},
            ValueError,
            r"x must be .*\[batch_size, 1, num_heads, value_dim",
        ),
        ({"dt": zeros(2, 1, 4, 6)}, ValueError, r"dt must be .*\[batch_size, 1, num_heads\]"),
        ({"A": zeros(4, 6, 8)}, ValueError, r"A must be \[num_heads\]"),
        ({"state": zeros(2, 4, 8, 6)}, ValueError, r"state must be .* value_dim, key_dim\]"),
        ({"state": None}, TypeError, "state must be a .* (tensor|array), but is None"),
        ({"dt_limit": (1.0, 0.0)}, ValueError, "dt_limit must have least <= greatest"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **TEST.rounded(step_case((2, 1, 4, 6, 8), True), "float32") | change)
