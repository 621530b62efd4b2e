"""fused_mamba3_step, with a state of its own and with a pool."""

import mamba3_cases
from mamba3_cases import Mamba3Ops, cut, make_case
from mamba_test import StepTest
from op_test import Case
from reference import mamba3


class TestFusedMamba3Step(Mamba3Ops, StepTest):
    op = "fused_mamba3_step"
    reference = staticmethod(mamba3.fused_mamba3_step)
    random_case = staticmethod(mamba3_cases.random_step_case)
    cases = {
        "flat": Case(cut(make_case((3, 1, 2, 64, 128), True).inputs, 0)),
        "with_axis": make_case((2, 1, 4, 5, 7), True, 2, without="dz"),
    }
