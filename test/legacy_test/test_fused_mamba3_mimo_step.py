"""fused_mamba3_mimo_step, with a state of its own and with a pool."""

from functools import partial

import mamba3_cases
import pytest
from mamba3_cases import Mamba3Ops, cut, make_case
from mamba_test import StepTest, each_dtype, torch_kernels, zeros
from op_test import Case
from reference import mamba3

pytestmark = pytest.mark.brief
OP = "fused_mamba3_mimo_step"


class TestFusedMamba3MimoStep(Mamba3Ops, StepTest):
    op = OP
    reference = staticmethod(mamba3.fused_mamba3_mimo_step)
    random_case = staticmethod(partial(mamba3_cases.random_step_case, mimo=True))
    cases = {
        "flat": Case(cut(make_case((3, 1, 2, 64, 128), True, rank=4).inputs, 0), {"norm_eps": 0.5}),
        "with_axis": make_case(
            (2, 1, 4, 5, 7), True, 2, rank=3, without=["d", "z", "mimo_z", "norm_weight"]
        ),
    }
    make_case = staticmethod(partial(make_case, rank=3))


TEST = TestFusedMamba3MimoStep()


@each_dtype
@torch_kernels
@pytest.mark.parametrize("without", [[], ["norm_weight"], ["d", "z"]], ids=str)
@pytest.mark.parametrize(
    ("rank", "dims", "angles"),
    [
        (1, (64, 64), 32),
        (2, (72, 36), 5),
        (3, (128, 128), 64),
        (4, (64, 128), 32),
        (5, (136, 64), 0),
    ],
    ids=str,
)
def test_whole_and_partial_tiles(eager, rank, dims, angles, without, dtype):
    options = {"rank": rank, "angles": angles, "without": without}
    TEST.check(eager, dtype, make_case((2, 1, 4, *dims), True, 2, **options))
    if "z" not in without:
        TEST.check_pools(eager, dtype, dims, **options)


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(2, 2, 3, 1, 8)}, ValueError, r"q must be .*\[batch_size, 1, rank, num_groups"),
        (
            {"k_prev": zeros(2, 4, 3, 8)},
            ValueError,
            r"k_prev must be \[batch_size, rank, num_heads",
        ),
        ({"norm_eps": -1.0}, ValueError, "norm_eps must"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    inputs = TEST.rounded(TEST.make_case((2, 1, 4, 6, 8), True), "float32") | change
    attrs = {"norm_eps": inputs.pop("norm_eps", 1e-5)}
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.run(lambda **x: TEST.call(runner.F, **x, **attrs), inputs)
