"""fused_mamba3_mimo_scan."""

from functools import partial

import mamba3_cases
import numpy as np
import pytest
from mamba3_cases import Mamba3Ops, make_case
from mamba_test import ScanTest, each_dtype, in_torch, on_the_gpu, torch_kernels, zeros
from op_test import TOLERANCES, Case, assert_close
from reference import mamba3
from reference.mamba3 import WEIGHTS

pytestmark = pytest.mark.brief
OP = "fused_mamba3_mimo_scan"


class TestFusedMamba3MimoScan(Mamba3Ops, ScanTest):
    op = OP
    reference = staticmethod(mamba3.fused_mamba3_mimo_scan)
    random_case = staticmethod(partial(mamba3_cases.random_case, mimo=True))
    cases = {
        "bare": make_case((2, 19, 2, 64, 128), rank=4, without=["d", "z", "mimo_z", "norm_weight"]),
        "packed_and_masked": make_case(
            (1, 20, 4, 24, 16),
            True,
            2,
            rank=3,
            mask=np.arange(20)[None] % 4,
            cu_seqlens=[0, 3, 3, 17, 20],
            output_final_state=True,
            norm_eps=0.5,
        ),
    }
    make_case = staticmethod(partial(make_case, rank=2))


TEST = TestFusedMamba3MimoScan()


@each_dtype
@torch_kernels
@pytest.mark.parametrize("without", [[], ["norm_weight"], ["z"]], ids=str)
@pytest.mark.parametrize(
    ("rank", "key_dim"), [(1, 64), (2, 7), (3, 33), (4, 128), (5, 16), (16, 8)], ids=str
)
def test_every_rank(eager, rank, key_dim, without, dtype):
    """All the pairs rotate, and so an odd key_dim leaves only its last channel."""
    options = {"rank": rank, "angles": key_dim // 2, "without": without}
    TEST.check(eager, dtype, TEST.with_states((1, 70, 4, 16, key_dim), groups=2, **options))


@each_dtype
@on_the_gpu
@pytest.mark.parametrize("chunks", ["", "2"])
@pytest.mark.parametrize(
    ("rank", "dims"), [(1, (64, 64)), (3, (80, 72)), (4, (64, 128)), (8, (16, 256))], ids=str
)
def test_segments(eager, rank, dims, chunks, dtype, monkeypatch):
    """Without the norm, 16-bit tokens have 16-bit rows."""
    monkeypatch.setenv("SEQFUSE_TEST_PATH", "chunked")
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", chunks)
    options = {"mask": np.arange(170)[None] % 11, "cu_seqlens": [0, 20, 20, 166, 170]}
    case = TEST.with_states((1, 170, 4, *dims), rank=rank, without=["norm_weight"], **options)
    if chunks:
        case.inputs["angles"] = case.inputs["angles"][:, :, :1].copy()
    TEST.check(eager, dtype, case)


@torch_kernels
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_angles_gradient_at_strong_decays(eager, dtype):
    """The q . k within a token are far larger than all else, and do not depend on the angles."""
    case = make_case((1, 70, 2, 64, 128), rank=4, without=["norm_weight"])
    case.inputs["dt"] = np.random.default_rng(0).lognormal(np.log(2), 0.5, (1, 2, 70))
    case.inputs["adt"] = -12 * case.inputs["dt"]
    TEST.check(eager, dtype, case)


@in_torch
@each_dtype
@pytest.mark.parametrize("adts", [[0], [-3], [0, -1e-6, -0.3, -200, -np.inf]], ids=str)
def test_every_decay_is_right(eager, adts, dtype):
    case, random = TEST.with_states((1, 70, 2, 64, 64), rank=4), np.random.default_rng(0)
    case.inputs["adt"] = random.choice(np.array(adts, float), (1, 2, 70))
    case.inputs["trap"][..., 1::3] = random.choice([-100, 100], (1, 2, 23))
    TEST.check(eager, dtype, case)


@each_dtype
@torch_kernels
def test_the_gates_of_a_real_model(eager, dtype):
    """Its rates run from -1 to -16, and its steps from 0.001 to 10.

    Such a step is up to five turns, which the fallback rounds to float32 and the kernels do not.
    """
    case = TEST.with_states((1, 140, 4, 64, 64), rank=4)
    case.inputs["dt"] = 10 ** np.random.default_rng(0).uniform(-3, 1, (1, 4, 140))
    case.inputs["adt"] = case.inputs["dt"] * np.array([[-1], [-3], [-8], [-16]])
    TEST.check(eager, dtype, case)


def counting_case(seq_len, rank, **inputs):
    """q = k = e0, v = 1, dt = 1, the ranks' weights are 1, and the rest is 0."""
    shaped = make_case((1, seq_len, 1, 16, 16), rank=rank, without=["d", "z", "norm_weight"]).inputs
    plain = {name: np.full_like(x, name in ("v", "dt", *WEIGHTS)) for name, x in shaped.items()}
    plain["q"][..., 0] = plain["k"][..., 0] = 1
    return Case(plain | inputs, {"output_final_state": True})


def test_the_trapezoid_skips_masked_tokens(eager):
    """Each rank reads what both wrote: half of the newest token, and all of each earlier one."""
    mask = np.array([[0, 1, 0, 0, 1, 1, 0]])
    (y, *_), _ = TEST.run(eager, counting_case(7, 2, mask=mask), "float32")
    assert y[0, :, 0, 0].tolist() == [0, 2, 0, 0, 6, 10, 0]


def test_an_angle_turns_a_channel_towards_the_one_half_a_key_away(eager):
    case = counting_case(1, 1, angles=np.full((1, 1, 1, 1), np.arctanh(0.5)))
    (_, theta, _, k_prev, _), _ = TEST.run(eager, case, "float32")
    assert_close(theta.ravel(), np.array([np.pi / 2]), TOLERANCES["float32"])
    assert_close(k_prev.ravel(), np.eye(16)[8], TOLERANCES["float32"])


@pytest.mark.runners(hosts=["torch"], devices=["cpu"])
def test_one_rank_is_the_single_input_scan_on_reordered_channels(eager):
    single = make_case((2, 20, 2, 6, 8), angles=3)
    inputs = single.inputs | dict.fromkeys(WEIGHTS[:3], np.ones((2, 1, 6)))
    for name, axis in {"q": 2, "k": 2, "q_bias": 1, "k_bias": 1}.items():
        inputs[name] = np.expand_dims(inputs[name][..., [0, 2, 4, 6, 1, 3, 5, 7]], axis)
    (y,), _ = TEST.run(eager, Case(inputs), "float64")
    expected, _ = eager.call("fused_mamba3_scan", **single.inputs)
    assert_close(y, expected, TOLERANCES["float64"])


def of_rank(rank):
    keys = dict.fromkeys("qk", zeros(2, 3, rank, 1, 8))
    biases = dict.fromkeys(["q_bias", "k_bias"], zeros(4, rank, 8))
    return keys | biases | dict.fromkeys(WEIGHTS[:3], zeros(4, rank, 6))


@pytest.mark.runners(modes=["eager", "static"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(2, 3, 1, 8)}, ValueError, r"q must be \[batch_size, seq_len, rank, num_gro"),
        ({"k": zeros(2, 3, 3, 1, 8)}, ValueError, r"k must be .* rank = 2 \(from q\)"),
        (dict.fromkeys("qk", zeros(2, 3, 2, 3, 8)), ValueError, "q must .* divides num_heads"),
        (of_rank(17), ValueError, "q must have a rank from 1 to 16, but has 17"),
        ({"q_bias": zeros(4, 8)}, ValueError, r"q_bias must be \[num_heads, rank, key_dim\]"),
        ({"mimo_v": zeros(4, 2, 8)}, ValueError, "mimo_v must be .* value_dim = 6"),
        ({"mimo_out": zeros(4, 2, 6, dtype="int32")}, TypeError, "mimo_out must be float16, bfl"),
        ({"mimo_out": None}, TypeError, "mimo_out must be a .* (tensor|array), but is None"),
        ({"mimo_z": None}, TypeError, "z needs mimo_z"),
        ({"angles": zeros(2, 3, 4, 5)}, ValueError, "angles must have num_angles <= key_dim / 2"),
        ({"norm_weight": zeros(24)}, ValueError, r"norm_weight must be \[num_heads, value_dim\]"),
        ({"norm_eps": -1.0}, ValueError, "norm_eps must"),
        ({"mask": zeros(2, 4)}, ValueError, r"mask must be \[batch_size, seq_len\]"),
        ({"initial_state": [None] * 3}, ValueError, "initial_state must be .* but has 3 items"),
    ],
)
def test_bad_arguments(runner, change, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        runner.call(OP, **TEST.rounded(TEST.make_case((2, 3, 4, 6, 8)), "float32") | change)
