"""Pools, saved steps, snapshots, padding and batch invariance, in every scan."""

from itertools import pairwise

import numpy as np
import pytest
from op_test import DTYPES, TOLERANCES, assert_close
from serving_cases import HEADS, SCANS, floating, rows_of, state_dtype

import seqfuse

every_scan = pytest.mark.parametrize("scan", SCANS.values(), ids=SCANS)
by_torch = pytest.mark.runners(hosts=["torch"], modes=["eager"])
on_the_gpu = pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
# The tokens' dtype and the pool's.
PRECISIONS = [
    ("float64", "float64"),
    ("float32", "float32"),
    ("bfloat16", "float32"),
    ("float16", "bfloat16"),
    ("float32", "float16"),
]
# key_dim and value_dim. The first go token by token on the GPU, and the others reach each kernel.
DIMS = [(6, 5), (64, 64), (128, 136), (256, 64)]


def needs(runner, dtype):
    if runner.device == "gpu" and dtype == "float64":
        pytest.skip("the scans have no float64 on the GPU")


def tolerance_of(*dtypes):
    return max(TOLERANCES[np.dtype(dtype).name] for dtype in dtypes)


def assert_state(scan, actual, row, expected, dtype):
    for name, x, wanted in zip(scan.states, actual, expected, strict=True):
        own = x[row : row + 1]
        if name == "theta":  # which may have wrapped
            own = wanted + (own.astype(np.float64) - wanted + np.pi) % (2 * np.pi) - np.pi
        assert_close(own, wanted, tolerance_of(DTYPES[dtype], x.dtype), name)


def assert_only_these_changed(after, pool, rows):
    for x, before in zip(after, pool.values(), strict=True):
        others = np.setdiff1d(np.arange(len(x)), rows)
        assert x.dtype == before.dtype
        assert x[others].tobytes() == before[others].tobytes()


def check_prefill(runner, scan, dtype, pool_dtype, dims, bounds, seq_len, every=64, mask=None):
    """The second sequence is skipped, and the third starts afresh from a row of NaN."""
    inputs, pool = scan.inputs(dtype, (1, seq_len), dims), scan.pool(pool_dtype, 7, dims)
    count = len(bounds) - 1
    indices, has_state = np.array([4, -1, 0, 6, 2])[:count], np.arange(count) != 2
    scan.poison(inputs, np.s_[:, bounds[-1] :])
    scan.poison(inputs, np.s_[:, bounds[1] : bounds[2]])
    if mask is not None:
        scan.poison(inputs, ~mask)
        inputs["mask"] = mask
    starts = [rows_of(pool, indices[i], not has_state[i]) for i in range(count)]
    for x in pool.values():
        x[0] = np.nan
    serving = {"state_indices": indices, "has_initial_state": has_state}
    given = {**inputs, **pool, **serving, "cu_seqlens": np.array(bounds)}
    y, *results = scan.run(runner, given, snapshot_every=every)
    after, snapshots = results[: len(pool)], results[len(pool) :]

    assert_only_these_changed(after, pool, indices[indices >= 0])
    assert not y[:, bounds[-1] :].any()
    assert {(len(x), x.dtype.name) for x in snapshots} == {(seq_len // every, state_dtype(dtype))}
    taken = 0
    for index, start, (begin, end) in zip(indices, starts, pairwise(bounds), strict=True):
        for stop in range(begin + every, end + 1, every):
            if index < 0:
                assert not any(x[taken].any() for x in snapshots)
            else:
                wanted = scan.expected(scan.cut(inputs, 0, slice(begin, stop)), start)[1:]
                assert_state(scan, snapshots, taken, wanted, dtype)
            taken += 1
        if index < 0:
            assert not y[:, begin:end].any()
            continue
        wanted_y, *wanted = scan.expected(scan.cut(inputs, 0, slice(begin, end)), start)
        assert_close(y[:, begin:end], wanted_y, TOLERANCES[dtype], "y")
        assert_state(scan, after, index, wanted, dtype)
    assert not any(x[taken:].any() for x in snapshots)


@every_scan
def test_a_packed_prefill_through_a_pool(eager, scan):
    check_prefill(eager, scan, "float32", "float32", (8, 8), [0, 66, 68, 71], 130)


@by_torch
@every_scan
@pytest.mark.parametrize(("dtype", "pool_dtype"), PRECISIONS)
def test_prefill_in_each_precision(eager, scan, dtype, pool_dtype):
    needs(eager, dtype)
    check_prefill(eager, scan, dtype, pool_dtype, (8, 16), [0, 130, 200, 264, 264, 267], 330)


@on_the_gpu
@every_scan
@pytest.mark.parametrize("segment_tokens", [None, 64, 192])
@pytest.mark.parametrize(
    ("dtype", "dims"), [("float16", (128, 64)), *[("bfloat16", dims) for dims in DIMS]]
)
def test_prefill_in_each_kernel(eager, scan, dtype, dims, segment_tokens, monkeypatch):
    if segment_tokens:
        chunk = 16 if scan is SCANS["rwkv7"] else 64
        monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", str(segment_tokens // chunk))
    pool_dtype = "float32" if segment_tokens == 64 else "bfloat16"
    check_prefill(eager, scan, dtype, pool_dtype, dims, [0, 300, 310, 438], 450, every=128)
    assert seqfuse.last_scan_path() == ("recurrent" if dims == DIMS[0] else "chunked")


@on_the_gpu
@every_scan
@pytest.mark.parametrize("seed", range(6))
def test_any_packed_batch_may_be_cut(eager, scan, seed, monkeypatch):
    """Sequences end at, before and after the segments' ends, among empty ones and padding."""
    rng, segment = np.random.default_rng(seed), 64
    lengths = rng.choice([0, 0, 1, 9, 63, 64, 65, 127, 128, 129, 200], size=2 + 3 * seed)
    bounds, rows = np.cumsum([0, *lengths]), rng.permutation(len(lengths))
    chunk = 16 if scan is SCANS["rwkv7"] else 64
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", str(segment // chunk))
    inputs = scan.inputs("bfloat16", (1, bounds[-1] + seed % 3 * 70), (64, 64))
    pool = scan.pool("float32", len(rows), (64, 64))
    scan.poison(inputs, np.s_[:, bounds[-1] :])
    y, *after = scan.run(eager, {**inputs, **pool, "state_indices": rows, "cu_seqlens": bounds})
    assert not y[:, bounds[-1] :].any()
    for row, (begin, end) in zip(rows, pairwise(bounds), strict=True):
        wanted = list(rows_of(pool, row, is_fresh=False).values())
        if begin < end:
            tokens = scan.cut(inputs, 0, slice(begin, end))
            wanted_y, *wanted = scan.expected(tokens, rows_of(pool, row, is_fresh=False))
            assert_close(y[:, begin:end], wanted_y, TOLERANCES["bfloat16"], "y")
        assert_state(scan, after, row, wanted, "bfloat16")


@by_torch
@every_scan
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_snapshots_among_masked_tokens(eager, scan, dtype):
    mask = np.ones((1, 220), bool)
    mask[0, :66] = mask[0, 125:131] = mask[0, 192] = False
    check_prefill(eager, scan, dtype, "float32", (8, 16), [0, 200, 201], 220, mask=mask)


@by_torch
@every_scan
@pytest.mark.parametrize("with_pool", [False, True])
def test_a_batch_that_is_not_packed(eager, scan, with_pool, monkeypatch):
    monkeypatch.setenv("SEQFUSE_SEGMENT_CHUNKS", "1")
    inputs, pool = scan.inputs("bfloat16", (2, 140)), scan.pool("float32", 2)
    rows = [1, 0] if with_pool else [0, 1]
    serving = {"has_initial_state": np.array([0, 1])}
    serving |= {"state_indices": np.array(rows, "int32")} if with_pool else {}
    y, *results = scan.run(eager, {**inputs, **pool, **serving}, snapshot_every=64)
    without_snapshots = scan.run(eager, {**inputs, **pool, **serving})
    for row in range(2):
        start = rows_of(pool, rows[row], is_fresh=row == 0)
        for count in range(2):
            wanted = scan.expected(scan.cut(inputs, row, slice(64 * count + 64)), start)[1:]
            assert_state(scan, results[len(pool) :], 2 * row + count, wanted, "bfloat16")
        wanted_y, *wanted = scan.expected(scan.cut(inputs, row, slice(None)), start)
        for own_y, *state in ([y, *results[: len(pool)]], without_snapshots):
            assert_close(own_y[row : row + 1], wanted_y, TOLERANCES["bfloat16"], "y")
            assert_state(scan, state, rows[row], wanted, "bfloat16")


def check_saves(runner, scan, dtype, pool_dtype, dims, tokens=4):
    """Two sequences share their source, one overwrites its own, and one is skipped."""
    inputs, pool = scan.inputs(dtype, (4, tokens), dims), scan.pool(pool_dtype, 40, dims)
    sources = np.array([3, 3, 1, -1])
    saves = np.arange(8, 8 + 4 * tokens).reshape(4, tokens)[:, ::-1].astype("int32")
    saves[2, 0], saves[3] = 1, 3
    good = [tokens, tokens - 1, tokens]
    saves[1, -1] = -1
    scan.poison(inputs, np.s_[1, -1])
    given = {**inputs, **pool, "state_indices": sources, "save_indices": saves}
    y, *after = scan.run(runner, given, is_step=True)

    assert_only_these_changed(after, pool, saves[:3][saves[:3] >= 0])
    assert not y[3].any()
    for row, count in enumerate(good):
        for stop in range(1, count + 1):
            start = rows_of(pool, sources[row])
            wanted_y, *wanted = scan.expected(scan.cut(inputs, row, slice(stop)), start)
            assert_state(scan, after, saves[row, stop - 1], wanted, "float32")
            assert_close(y[row : row + 1, :stop], wanted_y, TOLERANCES[dtype], "y")


@every_scan
def test_a_step_saves_the_state_after_each_token(eager, scan):
    check_saves(eager, scan, "float32", "float32", (8, 8), tokens=3)


@pytest.mark.runners(modes=["side_stream", "cuda_graph"], devices=["gpu"])
@every_scan
def test_streams_and_graphs(runner, scan):
    check_prefill(runner, scan, "bfloat16", "bfloat16", (64, 64), [0, 66, 68, 71], 130)
    check_saves(runner, scan, "bfloat16", "float32", (64, 64))


@by_torch
@every_scan
@pytest.mark.parametrize(("dtype", "pool_dtype"), PRECISIONS)
def test_steps_in_each_precision(eager, scan, dtype, pool_dtype):
    needs(eager, dtype)
    for dims, tokens in zip(
        DIMS if eager.device == "gpu" else DIMS[:1], [8, 1, 4, 8], strict=False
    ):
        check_saves(eager, scan, dtype, pool_dtype, dims, tokens)
        inputs, pool = scan.inputs(dtype, (3, 1), dims), scan.pool(pool_dtype, 4, dims)
        given = {**inputs, **pool, "state_indices": np.array([2, -1, 0])}
        y, *after = scan.run(eager, given, is_step=True)
        assert_only_these_changed(after, pool, [0, 2])
        assert not y[1].any()
        for row, index in ((0, 2), (2, 0)):
            wanted_y, *wanted = scan.expected(scan.cut(inputs, row, slice(1)), rows_of(pool, index))
            assert_close(y[row : row + 1], wanted_y, TOLERANCES[dtype], "y")
            assert_state(scan, after, index, wanted, "float32")
        if eager.device == "gpu" and dims in DIMS[1:2]:
            assert seqfuse.last_scan_path() == "step"


@by_torch
@every_scan
@pytest.mark.parametrize("dims", DIMS[:2])
@pytest.mark.parametrize(
    ("sources", "saves", "message"),
    [
        ([0, 9, -2], None, "state_indices must be -1, or .* pool_size = 9, but has 9"),
        ([0, 4, 4], None, "state_indices must not repeat a row, but has 4 twice"),
        ([0, 2, 3], [[4, 9], [-2, 5]], "save_indices must be -1, or .* but has 9"),
        ([0, 2, 3], [[4, 5], [6, 4]], "save_indices must not repeat a row, but has 4 twice"),
        ([0, 2, 3], [[4, 4], [6, 6]], "save_indices must not repeat a row, but has 4 twice"),
        ([0, 2, 3], [[4, 3], [5, 6]], "save_indices must not name a row that another .* has 3"),
    ],
)
def test_bad_indices_touch_no_row(eager, scan, dims, sources, saves, message, monkeypatch):
    """Only the first sequence is good."""
    inputs, pool = scan.inputs("float32", (3, 2), dims), scan.pool("float32", 9, dims)
    given = {**inputs, **pool, "state_indices": np.array(sources)}
    if saves:
        given["save_indices"] = np.array([[0, -1], *saves])
    if eager.device == "gpu":
        y, *after = scan.run(eager, given, is_step=bool(saves))
        assert np.isfinite(y[0]).all()
        assert np.isnan(y[1:]).all()
        assert_only_these_changed(after, pool, [0])
        monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match=f"{scan.step if saves else scan.op}: {message}"):
        scan.run(eager, given, is_step=bool(saves))


@on_the_gpu
@every_scan
def test_bad_bounds_leave_the_pool_alone(eager, scan):
    inputs, pool = scan.inputs("bfloat16", (1, 20)), scan.pool("float32", 3)
    serving = {"state_indices": np.array([0, 1]), "cu_seqlens": np.array([0, 30, 20])}
    y, *after = scan.run(eager, {**inputs, **pool, **serving})
    assert np.isnan(y.astype("float32")).all()
    assert_only_these_changed(after, pool, [])


@by_torch
@every_scan
def test_bad_arguments(eager, scan):
    inputs = {**scan.inputs("float32", (2, 9)), **scan.pool("float32", 2)}
    rows, saves = {"state_indices": np.arange(2)}, {"save_indices": np.full((2, 9), -1)}
    for more, options, message in [
        ({}, {"snapshot_every": 96}, "snapshot_every must be a positive multiple of 64, but is 96"),
        ({}, {"snapshot_every": 0}, "snapshot_every must be a positive multiple of 64, but is 0"),
        ({"state_indices": np.arange(3)}, {}, r"state_indices must be \[batch_size\]"),
        ({"has_initial_state": np.ones(3, bool)}, {}, r"has_initial_state must be \[batch_size\]"),
        (saves, {"is_step": True}, "save_indices needs state_indices"),
        (rows | saves, {"is_step": True}, "save_indices takes at most 8 tokens, but has 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            scan.run(eager, {**inputs, **more}, **options)
    with pytest.raises(TypeError, match="must be a PyTorch tensor"):
        scan.run(eager, {**scan.inputs("float32", (2, 9)), **rows})
    tensors = eager.tensors(inputs, floating(inputs))
    with pytest.raises((ValueError, RuntimeError), match=f"{scan.op}: .*gradient"):
        scan.call(eager.F, **tensors, snapshot_every=64)[0].sum().backward()


@every_scan
@pytest.mark.runners(hosts=["torch"], modes=["eager", "fallback"])
@pytest.mark.parametrize(
    ("dtype", "dims"), [("float32", DIMS[0]), ("float32", (8, 8)), ("bfloat16", (16, 136))]
)
def test_padding_has_no_outputs_and_no_gradients(eager, scan, dtype, dims):
    bounds = np.array([0, 20, 20, 90])
    inputs = {**scan.inputs(dtype, (1, 170), dims), **scan.pool("float32", 3, dims)}
    random = np.random.default_rng(0)
    y_grad = random.standard_normal((1, 170, HEADS, dims[1])).astype(DTYPES[dtype])
    seeds = [random.standard_normal(inputs[name].shape).astype("float32") for name in scan.states]
    F, call = eager.F, scan.call

    def run(given, y_grad):
        tensors = {**given, "cu_seqlens": bounds}
        (y, *_), grads = eager.run(lambda **x: call(F, **x), tensors, given, [y_grad, *seeds])
        return {"y": y, **grads}

    unpadded = run(scan.cut(inputs, 0, slice(90)), y_grad[:, :90].copy())
    scan.poison(inputs, np.s_[:, 90:])
    y_grad[:, 90:] = np.nan
    for name, x in run(inputs, y_grad).items():
        if axis := scan.axis(name) or int(name == "y"):
            x, padding = np.split(x, [90], axis)
            assert not padding.any(), name
        assert_close(x, unpadded[name].astype("float64"), TOLERANCES["float32"], name)


@by_torch
@every_scan
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_batch_invariance(eager, scan, dtype):
    is_gpu = eager.device == "gpu"
    dims = (128, 128) if is_gpu else (8, 8)
    for seq_len, batch_size in [(1, 64), (700, 64), (8500, 3)] if is_gpu else [(1, 64), (70, 5)]:
        inputs = scan.inputs(dtype, (1, seq_len + 8), dims)
        pool = scan.pool("float32", batch_size, dims)
        own = scan.cut(inputs, 0, slice(5, 5 + seq_len))
        batch = {n: x.repeat(batch_size, 0) if scan.axis(n) else x for n, x in own.items()}
        bounds = {"cu_seqlens": np.array([0, 5, 5 + seq_len, 8 + seq_len])}
        for is_step in {False, seq_len == 1}:
            with seqfuse.batch_invariant():
                alone = scan.run(eager, {**own, **rows_of(pool, 1)}, is_step=is_step)
                among = [x[1:2] for x in scan.run(eager, {**batch, **pool}, is_step=is_step)]
                y, *state = scan.run(
                    eager, {**inputs, **{n: x[:3] for n, x in pool.items()}, **bounds}
                )
            packed = [y[:, 5 : 5 + seq_len], *[x[1:2] for x in state]]
            for others in [among] if is_step else [among, packed]:
                assert [x.tobytes() for x in alone] == [x.tobytes() for x in others]
