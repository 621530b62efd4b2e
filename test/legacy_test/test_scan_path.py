"""seqfuse.last_scan_path(), and the warning about a large call that goes token by token."""

import numpy as np
import pytest
from op_test import DTYPES
from processes import run

import seqfuse

on_a_gpu = pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
SCANS = {
    "generalized_delta_rule": lambda x, s: ([x] * 6, {"initial_state": s}),
    "gated_delta_rule": lambda x, s: (
        [x, x, x, x[..., 0], x[..., 0]],
        {"initial_state": s, "output_final_state": True},
    ),
    "fused_mamba2_scan": lambda x, s: (
        [x, x[..., 0], x[0, 0, :, 0], x, x],
        {"initial_states": s, "return_final_states": True},
    ),
}
LARGE_CALLS = """
import sys, torch, seqfuse
from seqfuse.torch import functional as F
assert seqfuse.last_scan_path() is None
x = torch.zeros(64, 1024, 8, 64, dtype=torch.bfloat16, device="cuda")
F.generalized_delta_rule(*[x] * 6)
F.generalized_delta_rule(*[x[:1, :9, :, :63]] * 6)
print("<large>", file=sys.stderr, flush=True)
for _ in range(2):
    F.generalized_delta_rule(*[x[..., :63]] * 6)
"""


@on_a_gpu
@pytest.mark.parametrize("op", SCANS)
@pytest.mark.parametrize(
    ("seq_len", "dim", "path"), [(70, 64, "chunked"), (1, 64, "step"), (70, 7, "recurrent")]
)
def test_it_names_the_kernel(eager, op, seq_len, dim, path):
    x = np.zeros((1, seq_len, 2, dim), DTYPES["bfloat16"])
    arguments, options = SCANS[op](x, np.zeros((1, 2, dim, dim), "float32"))
    eager.call(op, *arguments, **options)
    assert seqfuse.last_scan_path() == path


@on_a_gpu
def test_only_the_first_large_slow_call_warns(eager):
    before, after = run("-c", LARGE_CALLS)[1].split("<large>")
    assert "token by token" not in before
    assert after.count("the generalized delta rule runs token by token") == 1
