"""causal_conv1d: values, gradients, layouts, masks, packed batches and errors."""

from dataclasses import replace

import conv_cases
from conv_cases import make_case
from op_test import GPU_DTYPES, OpTest
from reference import conv

OP = "causal_conv1d"


class TestCausalConv1d(OpTest):
    op = OP
    reference = staticmethod(conv.causal_conv1d)
    random_case = staticmethod(conv_cases.random_case)
    random_count = 100
    gpu_dtypes = GPU_DTYPES
    autocasts = ("x", "initial_state")
    cases = {
        "plain": make_case((2, 19, 16), bias=False, state=False),
        "masked": replace(
            make_case((2, 5, 7), 3, mask=[[0, 0, 1, 1, 1], [1, 0, 1, 0, 0]], activation=None),
            dtypes={"weight": "state"},
        ),
        "packed": make_case((1, 11, 8), cu_seqlens=[0, 2, 2, 11]),
    }
