"""causal_conv1d_step, with a state of its own and with a pool."""

import conv_cases
from conv_cases import step_case
from op_test import GPU_DTYPES, OpTest
from reference import conv

OP = "causal_conv1d_step"


class TestCausalConv1dStep(OpTest):
    op = OP
    reference = staticmethod(conv.causal_conv1d_step)
    random_case = staticmethod(conv_cases.random_step_case)
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x", "state")
    cases = {
        "flat": step_case((3, 16)),
        "with_axis": step_case((2, 1, 7), 5, bias=False, activation=None),
    }
