import ml_dtypes
import numpy as np
import pytest
from op_test import Case, OpTest, normal
from reference import rope
from rope_options import random_layout, random_sizes

OP = "fused_rotary_position_embedding"
HALF = {"use_neox_rotary_style": False}


def heads(names, *leading, head_dim=16):
    return {name: normal(*leading, 3 - index, head_dim) for index, name in enumerate(names)}


def tables(*shape):
    """Random, so that a pair's two channels have different values."""
    return {"sin": normal(*shape), "cos": normal(*shape)}


class TestFusedRotaryPositionEmbedding(OpTest):
    op = OP
    reference = staticmethod(rope.fused_rotary_position_embedding)
    cases = {
        "no_tables": Case(heads("qkv", 2, 5), {"rotary_emb_base": 500.0}),
        "tables": Case({**heads("qk", 2, 5), **tables(1, 7, 1, 16)}, HALF),
        "no_k": Case({**heads("qv", 2, 5, head_dim=10), **tables(5, 6)}),
        "time_major": Case(
            {**heads("q", 5, 2), **tables(9, 16), "position_ids": np.arange(10).reshape(2, 5) % 9},
            {"time_major": True, **HALF},
            dtypes={"sin": "float32", "cos": "float32"},
        ),
        "batch_axis": Case({**heads("qk", 2, 5), **tables(2, 5, 16)}, HALF),
        "k_unused": Case({**heads("qkv", 2, 5), **tables(5, 16)}, unused=(1,)),
    }

    @staticmethod
    def random_case(random):
        batch_size, seq_len, head_dim, rotary_dim = random_sizes(random)
        case = Case({}, {"time_major": random.random() < 0.3}, layout=random_layout(random))
        leading = (seq_len, batch_size) if case.attrs["time_major"] else (batch_size, seq_len)
        for name in random.choice(["q", "qk", "qv", "qkv"]):
            case.inputs[name] = normal(*leading, random.choice([1, 2, 9]), head_dim, random=random)
        if random.random() < 0.8:
            rows = seq_len + int(random.integers(1, 4))
            count = batch_size if random.random() < 0.6 else 1
            shapes = (rows, rotary_dim), (count, rows, rotary_dim), (count, rows, 1, rotary_dim)
            shape = shapes[random.integers(3)]
            case.inputs.update(sin=normal(*shape, random=random), cos=normal(*shape, random=random))
            case.attrs["use_neox_rotary_style"] = random.random() < 0.5
            if random.random() < 0.5:
                case.dtypes.update(sin="float32", cos="float32")
            if random.random() < 0.5:
                case.inputs["position_ids"] = random.integers(0, rows, (batch_size, seq_len))
        return case


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def test_the_gradient_with_an_uneven_table(eager):
    sin = np.array([[1, 1, 0.1, 0.1]], np.float32)
    inputs = {"q": ones(1, 1, 1, 4), "sin": sin, "cos": 0 * sin}
    op = getattr(eager.F, OP)
    _, grads = eager.run(lambda **x: op(**x, **HALF), inputs, ["q"], [ones(1, 1, 1, 4)])
    np.testing.assert_allclose(grads["q"].ravel(), [0.1, 0.1, -1, -1], rtol=1e-6)


@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
def test_tables_with_a_batch_axis_in_a_large_call(eager):
    case = Case({**heads("qk", 3, 700, head_dim=128), **tables(3, 700, 128)}, HALF)
    TestFusedRotaryPositionEmbedding().check(eager, "bfloat16", case)


def test_k_with_another_batch_size(eager):
    with pytest.raises(ValueError, match=r"k must be .* batch_size = 2 \(from q\), but has 1"):
        eager.call(OP, ones(2, 3, 1, 8), ones(1, 3, 1, 8))


def test_v_with_no_heads(eager):
    arguments = ones(1, 8, 2, 8), None, ones(1, 8, 0, 8)
    if eager.has_empty_tensors:
        assert eager.call(OP, *arguments)[2].shape == (1, 8, 0, 8)
    else:
        with pytest.raises(ValueError, match=r"out_v would be empty.* Paddle 2"):
            eager.call(OP, *arguments)


def test_positions_are_not_rounded_to_bfloat16(eager):
    q = np.tile(np.array([1, 0], ml_dtypes.bfloat16), (1, 258, 1, 1))
    assert float(eager.call(OP, q)[0][0, 257, 0, 0]) == pytest.approx(0.819, abs=3e-3)


@pytest.mark.parametrize("head_dim", [2, 16])
@pytest.mark.parametrize("row", [-1, 4, 2**40])
def test_a_row_outside_the_tables_raises_or_gives_nan(eager, row, head_dim, monkeypatch):
    table = ones(4, head_dim)
    arguments = ones(1, 3, 2, head_dim), None, None, table, table, np.array([[0, row, 3]])
    if eager.device == "gpu":
        spoiled = np.isnan(eager.call(OP, *arguments)[0])
        assert spoiled[0, 1].all()
        assert not spoiled[0, ::2].any()
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"position_ids .* below table_len = 4, but has {row}"):
        eager.call(OP, *arguments)


@pytest.mark.parametrize("options", [HALF, {"position_ids": ones(1, 3, dtype="int64")}])
def test_options_that_need_tables(eager, options):
    with pytest.raises(AssertionError, match=r"needs both sin and cos\. fused_rope"):
        eager.call(OP, ones(1, 3, 1, 8), **options)


@pytest.mark.parametrize(
    ("sin", "cos", "message"),
    [
        ((2, 8), (2, 8), "at least seq_len = 3 rows, but have 2"),
        ((3, 10), (3, 10), "at most head_dim = 8, but is 10"),
        ((3, 5), (3, 5), "must be even, but is 5"),
        ((3, 8), (3, 4), r"cos must be .* rotary_dim = 8 \(from sin\), but has 4"),
        ((2, 3, 1, 8), (2, 3, 1, 8), r"sin must be \[batch_size or 1, table_len, 1, rotary_dim\]"),
        ((8,), (8,), r"sin must be \[table_len, rotary_dim\] or"),
    ],
)
def test_bad_tables(eager, sin, cos, message):
    with pytest.raises(ValueError, match=message):
        eager.call(OP, ones(1, 3, 1, 8), sin=ones(*sin), cos=ones(*cos))


@pytest.mark.runners(modes=["autocast"], devices=["cpu"])
def test_mixed_precisions_meet_in_float32_under_autocast(runner):
    outputs = runner.call(OP, ones(1, 3, 1, 8), ones(1, 3, 1, 8, dtype=ml_dtypes.bfloat16))
    assert outputs[1].dtype == np.float32
    np.testing.assert_array_equal(outputs[0], outputs[1])
