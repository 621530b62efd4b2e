"""`fused_squared_relu`."""

import numpy as np
import pytest
from op_test import GPU_DTYPES, Case, OpTest, normal, scattered
from reference import rwkv7


class TestFusedSquaredRelu(OpTest):
    op = "fused_squared_relu"
    reference = staticmethod(rwkv7.fused_squared_relu)
    gpu_dtypes = GPU_DTYPES
    cases = {"aligned": Case({"x": normal(2, 5, 64)})}

    @staticmethod
    def random_case(random):
        leading = [int(random.choice([0, 1, 2, 3, 5])) for _ in range(random.integers(4))]
        x = normal(*leading, int(random.choice([1, 7, 8, 2056])), random=random)
        return Case({"x": x}, layout=scattered(random) if random.random() < 0.4 else None)


@pytest.mark.runners(modes=["eager", "fallback"])
def test_values_that_are_not_finite(eager):
    out = eager.call("fused_squared_relu", np.array([np.nan, -np.inf, np.inf, -0.0], "float32"))
    np.testing.assert_array_equal(np.ravel(out), [np.nan, 0, np.inf, 0])
