"""Under batch_invariant, a sequence has the same bits alone, in a batch of 64 and packed.

These are the ops that are no scan: the convolution, the token shift, rotary, the norm, the maps
around RWKV-7's and Mamba-3's recurrences, LSTM and GRU.
"""

import numpy as np
import pytest
from op_test import DTYPES, GPU_DTYPES, assert_close, widened
from reference import rnn
from rnn_cases import call_stack, make_case, make_stack, tolerance

import seqfuse

pytestmark = pytest.mark.runners(hosts=["torch"], modes=["eager"])
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)
# With a gap after each token, only a call of one token has aligned vectors.
each_layout = pytest.mark.parametrize(("seq_len", "gap"), [(1, 0), (1, 1), (37, 0)])

BATCH_SIZE, CHOSEN = 64, (0, 29, 63)


@pytest.fixture(autouse=True)
def invariant():
    with seqfuse.batch_invariant():
        yield


def assert_same_bits(actual, expected):
    for index, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert x.shape == y.shape
        assert x.tobytes() == y.tobytes(), f"output {index} differs"


def rope(F, q, k, q_norm=None, **options):
    return F.fused_rope(q, k, style="half", offset=70001, q_norm=q_norm, **options)


def qkv_rope(F, qkv, k_norm, **options):
    return F.fused_qkv_rope(qkv, 3, 1, style="interleaved", k_norm=k_norm, **options)


def convolve(F, x, weight, bias, **options):
    return F.causal_conv1d(x, weight, bias, activation="silu", output_final_state=True, **options)


def shift(F, x, mu, **options):
    return F.fused_token_shift(x, mu, **options)


def trapezoid(F, trap, dt, **options):
    outputs = F.fused_trapezoid_weights(trap.mT.contiguous(), dt.mT.contiguous(), **options)
    return [y.mT for y in outputs]


HEADS = (2, 64)
# The function, the shapes of a token's tensors and of the parameters, and whether it packs.
OPS = {
    "conv": (convolve, [(72,)], [(72, 4), (72,)], True),
    "shift": (shift, [(72,)], [(72,)], True),
    "rope": (rope, [(4, 128), (1, 128)], [], True),
    "rope_norm": (rope, [(4, 128), (1, 128)], [(128,)], True),
    "qkv_rope": (qkv_rope, [(5 * 20,)], [(20,)], True),
    "trapezoid": (trapezoid, [(3,)] * 2, [], True),
    "norm": (lambda F, *x: [F.fused_gated_rms_norm(*x)], [(256,)] * 2, [(256,)], False),
    "add_norm": (lambda F, *x: F.fused_add_norm(*x), [(264,)] * 2, [(264,)] * 2, False),
    "split": (
        lambda F, *x: F.fused_mamba3_split(*x)[:2],
        [(2 * 136 + 16,)],
        [(4,), (136,), (136,)],
        False,
    ),
    "value": (lambda F, *x: [F.fused_rwkv7_value(*x)], [HEADS] * 3, [HEADS], False),
    "key": (lambda F, *x: F.fused_rwkv7_key(*x), [HEADS] * 2, [HEADS] * 2, False),
    "output": (lambda F, *x: [F.fused_rwkv7_output(*x)], [HEADS] * 5, [HEADS] * 3, False),
}


@each_dtype
@each_layout
@pytest.mark.parametrize("name", OPS)
def test_ops_on_tokens(eager, name, seq_len, gap, dtype):
    function, token_shapes, parameter_shapes, packs = OPS[name]
    random = np.random.default_rng(0)

    def normal(*shape):
        return eager.tensor(random.standard_normal(shape).astype(DTYPES[dtype]))

    def tokens_of(shape):
        size = int(np.prod(shape))
        return normal(BATCH_SIZE, seq_len, size + gap)[..., :size].unflatten(-1, shape)

    def run(tokens, **options):
        return eager.arrays(function(eager.F, *tokens, *parameters, **options))

    tokens = [tokens_of(shape) for shape in token_shapes]
    parameters = [normal(*shape) for shape in parameter_shapes]
    batch = run(tokens)
    for row in CHOSEN:
        alone = run([x[row : row + 1].clone() for x in tokens])
        assert_same_bits(alone, [y[row : row + 1] for y in batch])
    bounds = {"cu_seqlens": eager.tensor(np.arange(BATCH_SIZE + 1) * seq_len)} if packs else {}
    packed = run([x.flatten(0, 1)[None] for x in tokens], **bounds)
    assert_same_bits([y.reshape(x.shape) for y, x in zip(packed, batch, strict=True)], batch)


@each_dtype
@pytest.mark.parametrize("with_lengths", [False, True])
@pytest.mark.parametrize(
    ("cell", "hidden", "proj_size", "layers"),
    [("lstm", 40, 0, 0), ("lstm", 136, 24, 0), ("gru", 72, 0, 0), ("gru", 33, 0, 2)],
)
def test_lstm_and_gru(eager, cell, hidden, proj_size, layers, with_lengths, dtype):
    """With lengths, a sequence alone is cut to its own. Without layers, the op is no stack."""
    seq_len = 35 if with_lengths else 1
    lengths = np.resize([1, 35, 3, 20], BATCH_SIZE) if with_lengths else None
    sizes, random = (BATCH_SIZE, seq_len, 50, hidden), np.random.default_rng(0)
    options = {"lengths": lengths, "proj_size": proj_size, "random": random}
    if layers:
        case = make_stack(cell, sizes, layers, bidirectional=True, **options)
    else:
        case = make_case(cell, sizes, **options)
    inputs = {
        name: x if name == "sequence_length" else x.astype(DTYPES[dtype])
        for name, x in case.inputs.items()
    }
    op = "fused_rnn_stack" if layers else f"fused_{cell}"

    def run(inputs):
        arguments = {**eager.tensors(inputs, ()), **case.attrs}
        outputs = call_stack(eager.F, **arguments) if layers else getattr(eager.F, op)(**arguments)
        return [y for y in eager.arrays(outputs) if y is not None]

    y, *states = run(inputs)
    expected = getattr(rnn, op)(**widened(inputs), **case.attrs)[0][0]
    assert_close(y, expected, tolerance(eager, case, dtype))
    for row in (0, 29, 62, 63):
        steps = lengths[row] if with_lengths else seq_len
        alone = {name: x for name, x in inputs.items() if name != "sequence_length"}
        alone |= {n: x[..., row : row + 1, :] for n, x in inputs.items() if n.startswith("initial")}
        own = np.s_[row : row + 1, :steps]
        in_batch = [y[own], *[x[..., row : row + 1, :] for x in states]]
        assert_same_bits(run(alone | {"x": inputs["x"][own]}), in_batch)
