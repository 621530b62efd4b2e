"""gated_delta_rule. On the GPU, keys of up to 256 in multiples of 8 take the chunked kernels."""

from dataclasses import replace

import gated_delta_cases
import numpy as np
import pytest
from gated_delta_cases import FUSED, make_case
from op_test import GPU_DTYPES, OpTest
from reference import gated_delta

OP = "gated_delta_rule"
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
each_rule = pytest.mark.parametrize("per_channel", [False, True], ids=["per_head", "per_channel"])


class TestGatedDeltaRule(OpTest):
    op = OP
    reference = staticmethod(gated_delta.gated_delta_rule)
    random_case = staticmethod(gated_delta_cases.random_case)
    random_count = 40
    gpu_dtypes = GPU_DTYPES
    autocasts = tuple("qkv")
    states = ("initial_state", 1)
    cases = {
        "bare": make_case((2, 19, 2, 2, 64, 64), with_state=False, output_final_state=False),
        "packed": replace(
            make_case((1, 40, 2, 4, 16, 24), cu_seqlens=[0, 3, 3, 36, 40], **FUSED),
            dtypes={"A_log": "state", "dt_bias": "state"},
        ),
        "masked_per_channel": replace(
            make_case(
                (2, 18, 1, 2, 32, 8),
                per_channel=True,
                mask=np.arange(36).reshape(2, 18) % 3,
                scale=0.25,
                lower_bound=-5.0,
                allow_neg_eigval=True,
                state_v_first=True,
                **FUSED,
            ),
            unused=(1,),
        ),
    }


TEST = TestGatedDeltaRule()


@each_rule
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.thorough(mode="fallback")
def test_the_rounding_of_a_decay_near_one_does_not_compound(eager, per_channel):
    case = make_case((1, 8200, 1, 1, 16, 8), per_channel, log_decay=-1e-5)
    case.inputs["beta"] *= 1e-3  # so that the first state lasts to the end
    TEST.check(eager, "float32", case)


@each_dtype
@each_rule
@pytest.mark.parametrize("log_decay", [0, -5, -np.inf, [0, -5, -30], [0, 0, 0, -np.inf]], ids=str)
def test_every_decay_is_right(eager, log_decay, per_channel, dtype):
    case = make_case((1, 70, 1, 2, 64, 64), per_channel, log_decay=log_decay)
    TEST.check(eager, dtype, case)
