import numpy as np
import pytest
from op_test import Case, OpTest, normal
from reference import rope
from rope_options import random_options, random_sizes

HEADS = {"num_heads": 4, "num_kv_heads": 2}


class TestFusedQkvRope(OpTest):
    op = "fused_qkv_rope"
    reference = staticmethod(rope.fused_qkv_rope)
    cases = {
        "plain": Case({"qkv": normal(2, 5, 8 * 16)}, {**HEADS, "style": "half", "offset": 3}),
        "norms": Case(
            {"qkv": normal(2, 37, 8 * 128), "q_norm": normal(128), "k_norm": normal(128)},
            {**HEADS, "style": "half", "base": 1e6},
        ),
        "unaligned": Case(
            {"qkv": normal(1, 6, 8 * 10), "q_norm": normal(10), "cu_seqlens": np.array([0, 2, 6])},
            {**HEADS, "style": "interleaved", "rotary_dim": 4},
        ),
        "only_k_used": Case(
            {"qkv": normal(2, 5, 8 * 32), "q_norm": normal(32), "k_norm": normal(32)},
            {**HEADS, "style": "interleaved"},
            unused=(0, 2),
        ),
    }

    @staticmethod
    def random_case(random):
        sizes = random_sizes(random)
        case = random_options(random, *sizes)
        heads, kv_heads = int(random.integers(1, 7)), int(random.integers(1, 4))
        case.inputs["qkv"] = normal(*sizes[:2], (heads + 2 * kv_heads) * sizes[2], random=random)
        case.attrs.update(num_heads=heads, num_kv_heads=kv_heads)
        case.unused = (int(random.integers(6)),)
        return case


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("shape", "heads", "error", "message"),
    [
        ((1, 2, 30), (2, 1), ValueError, "qkv's last dimension must be a multiple of .* 4, but is"),
        ((1, 2, 4, 8), (2, 1), ValueError, r"qkv must be \[batch_size, seq_len, "),
        ((1, 2, 32), (0, 1), ValueError, "num_heads must be from 1"),
        ((1, 2, 32), (6, -1), ValueError, "num_kv_heads must be from 0"),
        ((1, 2, 32), (2.0, 1), TypeError, "num_heads must be an int, but is of type float"),
    ],
)
def test_bad_arguments(runner, shape, heads, error, message):
    with pytest.raises(error, match=f"^fused_qkv_rope: {message}"):
        runner.call("fused_qkv_rope", np.zeros(shape, np.float32), *heads, style="half")
