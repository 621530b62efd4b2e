"""Pools, snapshots and saved steps of the ops whose state is their last few tokens."""

from dataclasses import dataclass

import numpy as np
import pytest
from conv_cases import padded_bounds, random_holes, transposed
from op_test import DTYPES, GPU_DTYPES, TOLERANCES, assert_close, normal, widened
from reference import conv, rwkv7
from reference.sequences import spans_of

in_torch = pytest.mark.runners(hosts=["torch"], modes=["eager"])
each_dtype = pytest.mark.parametrize("dtype", GPU_DTYPES)


@dataclass(frozen=True)
class Conv:
    width: int = 4

    def shapes(self, channels):
        """Of a state, and of the parameters."""
        return (channels, self.width - 1), {"weight": (channels, self.width), "bias": (channels,)}

    def call(self, F, state, **arguments):
        """Returns the first output, the state, the other outputs, and any snapshots."""
        if "save_indices" in arguments or arguments["x"].ndim == 2:
            return F.causal_conv1d_step(**arguments, state=state, activation="silu")
        options = {"activation": "silu", "output_final_state": True}
        return F.causal_conv1d(**arguments, initial_state=state, **options)

    def reference(self, state, **arguments):
        options = {"activation": "silu", "output_final_state": True}
        return conv.causal_conv1d(**arguments, initial_state=state, **options)[0]


@dataclass(frozen=True)
class Shift:
    mixes: int = 1

    def shapes(self, channels):
        return (channels,), {f"mu{i}": (channels,) for i in range(self.mixes)}

    def call(self, F, state, **arguments):
        mus = [arguments.pop(f"mu{i}") for i in range(self.mixes)]
        mixed, state, *snapshots = F.fused_token_shift(mu=mus, previous=state, **arguments)
        return (mixed[0], state, *mixed[1:], *snapshots)

    def reference(self, state, x, mask, **mus):
        first, *others, last = rwkv7.fused_token_shift(x, [*mus.values()], state, mask=mask)[0]
        return (first, last, *others)


each_op = pytest.mark.parametrize("op", [Conv(), Shift(2)], ids=["conv", "shift"])
OPS = [*map(Conv, [1, 2, 3, 4, 4, 4, 5, 8]), *map(Shift, [1, 1, 2, 6])]


def make_inputs(op, shape, rows, dtype="float32", state_dtype=None, random=None, **indices):
    """The state's values are exact in every dtype."""
    random = random or np.random.default_rng(shape)
    state_shape, shapes = op.shapes(shape[-1])
    inputs = {
        name: normal(*each, random=random).astype(DTYPES[dtype])
        for name, each in {"x": shape, **shapes}.items()
    }
    state = random.integers(-64, 64, (rows, *state_shape)) / 32
    inputs["state"] = state.astype(DTYPES[state_dtype or dtype])
    return inputs | {name: np.array(x) for name, x in indices.items() if x is not None}


def expected_results(op, inputs, snapshot_every=None):
    """Each sequence runs alone, and again up to each token after which a state is stored."""
    given = widened(inputs)
    x, states, mask = given.pop("x"), given.pop("state"), given.pop("mask", None)
    x = x if x.ndim == 3 else x[:, None]
    spans = spans_of(x.shape, given.pop("cu_seqlens", None))
    rows = given.pop("state_indices", range(len(spans)))
    has_state = given.pop("has_initial_state", [True] * len(spans))
    saves = given.pop("save_indices", None)
    outputs = np.zeros((getattr(op, "mixes", 1), *x.shape))
    new_states, snapshots = states.copy(), []

    def run(n, tokens):
        row, steps = spans[n]
        part = np.s_[row : row + 1, steps.start : steps.start + tokens]
        state = states[rows[n]] if has_state[n] else np.zeros(states.shape[1:])
        kept = None if mask is None else mask[part]
        y, state, *others = op.reference(state[None], x=x[part], mask=kept, **given)
        outputs[(slice(None), *part)] = [y, *others]
        return state[0]

    for n, (_, steps) in enumerate(spans):
        ends = range(snapshot_every, len(steps) + 1, snapshot_every) if snapshot_every else ()
        snapshots += [run(n, end) if rows[n] >= 0 else 0 for end in ends]
        if rows[n] < 0:
            continue
        targets = {len(steps): rows[n]} if saves is None else dict(enumerate(saves[n], 1))
        for tokens, target in targets.items():
            state = run(n, tokens)
            if target >= 0:
                new_states[target] = state
    first, *others = outputs.reshape(len(outputs), *inputs["x"].shape)
    if not snapshot_every:
        return [first, new_states, *others]
    taken = np.zeros((len(x) * (x.shape[1] // snapshot_every), *states.shape[1:]))
    for row, snapshot in enumerate(snapshots):
        taken[row] = snapshot
    return [first, new_states, *others, taken]


def run(runner, op, inputs, **attrs):
    def function(**tensors):
        return op.call(runner.F, **tensors, **attrs)

    if "state_indices" not in inputs:
        return runner.run(function, inputs)[0]
    if runner.mode != "eager" or runner.host != "torch":
        return runner.run_in_place(function, inputs, ["state"])
    tensors = runner.tensors(inputs, ())  # which keeps the pool's strides
    y, _, *others = function(**tensors)
    return runner.arrays([y, tensors["state"], *others])


def check(runner, op, inputs, context="", **attrs):
    results = run(runner, op, inputs, **attrs)
    expected = expected_results(op, inputs, **attrs)
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        like = inputs["state" if index == 1 and "state_indices" in inputs else "x"]
        assert actual.dtype == like.dtype
        if index == 1 or (attrs.get("snapshot_every") and index == len(results) - 1):
            np.testing.assert_array_equal(actual, wanted.astype(like.dtype), context)
        else:
            assert_close(actual, wanted, TOLERANCES[like.dtype.name], f"{context}output {index}")
            assert not actual[wanted == 0].any(), context


def random_pool_dtype(random, dtype):
    return dtype if random.random() < 0.5 else str(random.choice(GPU_DTYPES))


@each_dtype
@in_torch
def test_random_prefills(eager, dtype):
    for seed in range(90):
        random = np.random.default_rng([seed, GPU_DTYPES.index(dtype)])
        op = OPS[random.integers(len(OPS))]
        sizes = [1, 1, 3], [0, 1, 2, 7, 64, 129, 270], [5, 8, 264]
        shape = tuple(int(random.choice(x)) for x in sizes)
        bounds = padded_bounds(random, shape[1]) if shape[0] == 1 else None
        count, pooled = shape[0] if bounds is None else len(bounds) - 1, random.random() < 0.75
        rows = np.where(random.random(count) < 0.2, -1, random.permutation(6)[:count])
        inputs = make_inputs(
            op,
            shape,
            6 if pooled else count,
            dtype,
            random_pool_dtype(random, dtype) if pooled else None,
            random,
            cu_seqlens=bounds,
            mask=random_holes(random, shape[:2]) if random.random() < 0.3 else None,
            state_indices=rows if pooled else None,
            has_initial_state=random.random(count) < 0.5 if random.random() < 0.5 else None,
        )
        inputs["x"][:, shape[1] if bounds is None else bounds[-1] :] = np.nan
        if "mask" in inputs:
            inputs["x"][inputs["mask"] == 0] = np.nan
        if random.random() < 0.3:
            inputs["state"] = transposed(inputs["state"])
        every = [None, 64, 128][random.integers(3)]
        check(eager, op, inputs, f"seed {seed}, {op}, {shape}: ", snapshot_every=every)


@each_dtype
@in_torch
def test_random_saved_steps(eager, dtype):
    for seed in range(90):
        random = np.random.default_rng([seed, GPU_DTYPES.index(dtype)])
        op = OPS[random.integers(len(OPS))]
        shape = tuple(int(random.choice(x)) for x in ([1, 2, 5], [1, 2, 4, 8], [5, 8, 264]))
        count, steps, _ = shape
        own = random.permutation(count * (steps + 1)).reshape(count, steps + 1)
        rows = own[np.arange(count), random.integers(0, steps + 1, count)]  # perhaps a saved one
        inputs = make_inputs(
            op,
            shape,
            own.size,
            dtype,
            random_pool_dtype(random, dtype),
            random,
            state_indices=np.where(random.random(count) < 0.2, -1, rows),
            save_indices=np.where(random.random(shape[:2]) < 0.2, -1, own[:, 1:]),
        )
        if random.random() < 0.3:
            inputs["state"] = transposed(inputs["state"])
        check(eager, op, inputs, f"seed {seed}, {op}, {shape}: ")


@each_dtype
@in_torch
@pytest.mark.parametrize("pool", GPU_DTYPES)
@pytest.mark.parametrize(("batch_size", "channels"), [(3, 264), (3, 7), (300, 8)])
def test_one_token_takes_a_pool_of_any_dtype(eager, batch_size, channels, pool, dtype):
    rows = np.arange(batch_size)[::-1].copy() - 1
    for shape in [(batch_size, channels), (batch_size, 1, channels)]:  # the step, and a prefill
        inputs = make_inputs(Conv(), shape, batch_size, dtype, pool, state_indices=rows)
        check(eager, Conv(), inputs)


SERVED = pytest.mark.runners(modes=["eager", "jit", "cuda_graph", "side_stream"])


@each_op
@SERVED
def test_a_packed_prefill_in_every_host(runner, op):
    indices = {"state_indices": [2, -1, 0, 3], "has_initial_state": [True, True, False, True]}
    inputs = make_inputs(op, (1, 260, 8), 4, cu_seqlens=[0, 70, 134, 200, 201], **indices)
    check(runner, op, inputs, snapshot_every=64)


@each_op
@SERVED
def test_sequences_may_share_a_row_that_none_writes(runner, op):
    saves = [[1, 2], [0, 1], [-1, 3]]
    inputs = make_inputs(op, (3, 2, 8), 5, state_indices=[0, -1, 0], save_indices=saves)
    check(runner, op, inputs)


@each_op
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["cpu"])
def test_a_pool_of_float64(eager, op):
    check(eager, op, make_inputs(op, (2, 2, 8), 3, "float64", state_indices=[2, 0]))


@each_op
@in_torch
def test_many_blocks_read_a_row_before_it_changes(eager, op):
    inputs = make_inputs(op, (2, 1500, 264), 3, "bfloat16", state_indices=[2, 0])
    check(eager, op, inputs)
    check(eager, op, inputs | {"mask": np.tile(np.arange(1500) >= 1498, (2, 1))})


@each_op
@in_torch
@pytest.mark.parametrize("channels", [8, 5])
def test_nan_reaches_no_earlier_state_and_no_fresh_sequence(eager, channels, op):
    inputs = make_inputs(op, (1, 3, channels), 4, state_indices=[0], save_indices=[[1, 2, 3]])
    expected = expected_results(op, inputs)[1]
    inputs["x"][:, 2] = np.nan
    np.testing.assert_array_equal(run(eager, op, inputs)[1][:3], expected[:3])
    inputs = make_inputs(op, (1, 1, channels), 1, state_indices=[0], has_initial_state=[False])
    inputs["state"][:] = np.nan
    check(eager, op, inputs)


@each_op
@in_torch
@pytest.mark.parametrize("channels", [8, 5])
@pytest.mark.parametrize(
    ("rows", "saves", "message"),
    [
        ([1, 1, 0], None, "state_indices must not repeat a row"),
        ([7, -2, 0], None, "state_indices must be -1, or at least 0"),
        ([1, 2, 0], [[3, 4], [-1, 3], [5, 0]], "save_indices must not repeat a row"),
        ([1, 2, 0], [[3, 2], [4, -1], [5, 0]], "save_indices must not name a row that another"),
        ([1, 2, 0], [[3, 3], [4, 7], [5, 0]], "save_indices must not repeat a row"),
    ],
)
def test_bad_indices_raise_or_give_nan(eager, rows, saves, message, channels, op, monkeypatch):
    """Only the last sequence's are good."""
    shape = (3, 2 if saves else 70, channels)
    inputs = make_inputs(op, shape, 7, state_indices=rows, save_indices=saves)
    if eager.device == "gpu":
        y, pool, *_ = run(eager, op, inputs)
        expected = expected_results(op, inputs | {"state_indices": np.array([-1, -1, 0])})
        assert np.isnan(y[:2]).all()
        assert_close(y[2], expected[0][2], TOLERANCES["float32"])
        np.testing.assert_array_equal(pool, expected[1])
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        run(eager, op, inputs)


@each_op
@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize(("count", "tokens"), [(90, 1), (1500, 1), (90, 3), (700, 3)])
def test_random_conflicts_spoil_only_their_own_sequences(eager, count, tokens, op):
    """A large batch counts each row's uses, where a small one compares its indices."""
    random, size = np.random.default_rng(count), 8 * count * tokens
    rows, saves = random.integers(size, size=count), random.integers(size, size=(count, tokens))
    rows[::17], saves[::5, -1] = -1, -1
    saves[1::4, 0] = rows[1::4]
    written = (saves if tokens > 1 else rows[:, None]) | -(rows == -1)[:, None].astype(int)
    bad = np.zeros(count, bool)
    for own in np.flatnonzero(rows >= 0):
        others, targets = np.arange(count) != own, written[own][written[own] >= 0]
        bad[own] = len(set(targets)) < len(targets) or rows[own] in written[others]
        bad[own] |= np.isin(targets, np.append(written[others], rows[others])).any()
    assert 0 < bad.sum() < count / 2
    indices = {"state_indices": rows, "save_indices": saves if tokens > 1 else None}
    inputs = make_inputs(op, (count, tokens, 8), size, **indices)
    y, pool, *_ = run(eager, op, inputs)
    expected = expected_results(op, inputs | {"state_indices": np.where(bad, -1, rows)})
    assert np.isnan(y[bad]).all()
    assert_close(y[~bad], expected[0][~bad], TOLERANCES["float32"])
    np.testing.assert_array_equal(pool, expected[1])


@in_torch
@pytest.mark.parametrize(
    "other", [{"mask": np.ones((1, 2))}, {"cu_seqlens": np.array([0, 2])}, {"snapshot_every": 64}]
)
def test_what_a_shift_cannot_combine_with_saves(eager, other):
    x, indices = np.zeros((1, 2, 8), "float32"), np.array([[0, 1]])
    pool = {"previous": x[0], "state_indices": indices[0, :1], "save_indices": indices}
    with pytest.raises(
        ValueError, match=f"save_indices cannot be combined with {next(iter(other))}"
    ):
        eager.call("fused_token_shift", x, x[0, 0], **pool, **other)
