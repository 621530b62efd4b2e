"""The mixing layers on pools: each sequence gives what it gives alone in a plain call."""

import numpy as np
import pytest
import runners
from mixer_cases import LAYERS, X, assert_same_results, each_variant, fresh, make
from op_test import TOLERANCES, assert_close

pytestmark = runners.kernels_in_paddle_and_torch
ROWS = 9
LONG = np.random.default_rng(2).standard_normal((1, 210, 32), "float32")
PACKED = {
    "cu_seqlens": [0, 130, 130, 133, 200, 201],
    "state_indices": [4, 7, -1, 0, 2],
    "has_initial_state": [True, True, True, False, True],
}
SAVED = {"state_indices": [4, -1, 4], "save_indices": [[1, -1, 3], [4, 0, 0], [5, 6, 8]]}


@pytest.fixture
def no_grad(eager):
    with runners.require_host(eager.host).no_grad():
        yield


def parts(state):
    return [x for x in (state if isinstance(state, (tuple, list)) else [state]) if x is not None]


def mapped(function, state):
    if isinstance(state, (tuple, list)):
        return tuple(None if x is None else function(x) for x in state)
    return function(state)


def copied(runner, state):
    return [runner.array(x).copy() for x in parts(state)]


def tensors(runner, arguments):
    return {name: runner.tensor(np.array(x)) for name, x in arguments.items()}


def run(layer, x, state=None, **options):
    """The results without a time mix's `v_first`."""
    if not hasattr(layer, "ln_x"):
        return layer(x, state, **options)
    y, _, *others = layer(x, layer.x_r.detach().expand(x.shape), state, **options)
    return y, *others


def filled_pool(runner, layer):
    """Each row holds a real state. Also returns the same states, outside the pool."""
    pool = layer.make_pool(ROWS)
    x = runner.tensor(LONG[0, : 3 * ROWS].reshape(ROWS, 3, 32))
    run(layer, x, pool, state_indices=runner.tensor(np.arange(ROWS)))
    return pool, run(layer, x)[1]


def row_of(state, row):
    return mapped(lambda x: x[row : row + 1], state)


@each_variant
def test_a_packed_prefill_on_a_pool(eager, no_grad, name):
    layer, _ = make(eager, name)
    (pool, plain), kept = filled_pool(eager, layer), np.arange(210)[None] % 7 != 3
    expected, x = copied(eager, pool), np.where(kept[..., None], LONG, np.float32("nan"))
    x[:, 201:] = np.nan
    options = tensors(eager, {**PACKED, "mask": kept})
    y, after, snapshots = run(layer, eager.tensor(x), pool, **options, snapshot_every=64)

    outputs, stretches, bounds = np.zeros_like(LONG), [], PACKED["cu_seqlens"]
    for index in (0, 3, 4):
        start, end, row = bounds[index], bounds[index + 1], PACKED["state_indices"][index]
        state = row_of(plain, row) if PACKED["has_initial_state"][index] else None
        for first in range(start, end, 64):
            times = np.flatnonzero(kept[0, first : min(first + 64, end)]) + first
            own, state = run(layer, eager.tensor(LONG[:, times].copy()), state)
            outputs[:, times] = eager.array(own)
            stretches += [copied(eager, state)] * (first + 64 <= end)
        for rows, final in zip(expected, copied(eager, state), strict=True):
            rows[row] = final[0]
    assert_close(eager.array(y), outputs, 1e-5)
    assert not eager.array(y)[~outputs.any(2)].any()
    assert type(snapshots) is type(after) is type(plain)
    assert_same_results(copied(eager, pool), expected)
    assert_same_results(copied(eager, after), expected)
    assert_same_results(copied(eager, snapshots), map(np.concatenate, zip(*stretches, strict=True)))


@each_variant
def test_a_step_saves_the_state_after_each_token(eager, no_grad, name):
    layer, _ = make(eager, name)
    pool, plain = filled_pool(eager, layer)
    expected, x = copied(eager, pool), eager.tensor(LONG[0, 30:39].reshape(3, 3, 32))
    y, _ = run(layer, x, pool, **tensors(eager, SAVED))
    assert not eager.array(y)[1].any()
    for index in (0, 2):
        for count, row in enumerate(SAVED["save_indices"][index], 1):
            own, state = run(layer, x[index : index + 1, :count], row_of(plain, 4))
            for rows, saved in zip(expected, copied(eager, state), strict=True):
                rows[row] = saved[0] if row >= 0 else rows[row]
        assert_close(eager.array(y)[index], eager.array(own)[0], 1e-5)
    assert_same_results(copied(eager, pool), expected)


@each_variant
def test_masked_tokens_and_padding_add_nothing_to_the_gradients(eager, name):
    layer, _ = make(eager, name)
    parameters = [value for _, value in sorted(layer.named_parameters())]

    def results(x, seed, **options):
        x = eager.tensor(x, requires_grad=True)
        y, _ = run(layer, x, **tensors(eager, options))
        return eager.arrays([y, *eager.gradients([y], [x, *parameters], [eager.tensor(seed)])])

    mask = np.arange(21) % 3 > 0
    kept = mask & (np.arange(21) < 17)
    x, seed = np.where(kept[:, None], X[:1], np.float32("nan")), X[1:]
    y, x_grad, *grads = results(x, seed, mask=[mask], cu_seqlens=[0, 17])
    assert not y[:, ~kept].any()
    assert not x_grad[:, ~kept].any()
    expected = results(x[:, kept].copy(), seed[:, kept].copy())
    assert_same_results([y[:, kept], x_grad[:, kept], *grads], expected)


@pytest.mark.parametrize("name", ["time_mix", "mimo", "mamba2", "kda"])
def test_a_half_pool(eager, no_grad, name):
    layer, _ = make(eager, name)
    pool = layer.make_pool(ROWS, runners.require_host(eager.host).float16)
    dtypes = [x.dtype.name for x in copied(eager, pool)]
    assert dtypes == ["float32", *["float16"] * (len(dtypes) - 1)]
    x, rows = eager.tensor(X), eager.tensor(np.array([5, 1]))
    run(layer, x[:, :20], pool, state_indices=rows)
    y, _ = run(layer, x[:, 20:], pool, state_indices=rows)
    assert_close(eager.array(y), eager.array(run(layer, x)[0])[:, 20:], TOLERANCES["float16"])


def test_a_layer_without_a_convolution_has_no_pool_for_it(eager, no_grad):
    layer, _ = make(eager, "gated_delta_net", use_short_conv=False)
    x, rows, pool = eager.tensor(LONG[:, :64]), eager.tensor(np.array([1])), layer.make_pool(2)
    _, after, snapshots = layer(x, pool, state_indices=rows, snapshot_every=64)
    assert pool[0] is after[0] is snapshots[0] is None
    expected = copied(eager, layer(x)[1])
    assert_same_results(copied(eager, row_of(pool, 1)) + copied(eager, snapshots), 2 * expected)


def prefill_and_verify(layer, pool, x, packed, saved):
    y, _, snapshots = run(layer, x, pool, **packed, snapshot_every=64)
    tokens = x[0, :9].reshape([3, 3, 32])
    return [y, run(layer, tokens, pool, **saved)[0], *parts(snapshots), *parts(pool)]


@pytest.mark.parametrize(
    "name", [x if x == "time_mix" else pytest.param(x, marks=pytest.mark.thorough) for x in LAYERS]
)
@pytest.mark.parametrize("full_graph", [False, True])
def test_a_compiled_layer_updates_its_pool(eager, no_grad, full_graph, name):
    layer, _ = make(eager, name)
    arguments = eager.tensor(LONG), tensors(eager, PACKED), tensors(eager, SAVED)
    pools = [filled_pool(eager, layer)[0] for _ in range(2)]
    expected = eager.arrays(prefill_and_verify(layer, pools[0], *arguments))
    if eager.host == "paddle":
        layer.eval()  # or Paddle builds a backward pass
        runners.require_host("paddle").jit.to_static(layer, full_graph=full_graph)
    else:
        runners.require_host("torch").compiler.reset()  # the layers share their count of recompiles
        layer.compile(fullgraph=full_graph, backend="aot_eager")
    assert_same_results(eager.arrays(prefill_and_verify(layer, pools[1], *arguments)), expected)


@each_variant
@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
def test_a_cuda_graph_follows_changing_indices(eager, no_grad, name):
    torch = runners.require_host("torch")
    layer, _ = make(eager, name)
    x, packed, saved = eager.tensor(LONG), tensors(eager, PACKED), tensors(eager, SAVED)
    pool, twin, scratch = (filled_pool(eager, layer)[0] for _ in range(3))
    prefill_and_verify(layer, scratch, x, packed, saved)  # the libraries start outside it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = prefill_and_verify(layer, pool, x, packed, saved)
    for shift, bounds in enumerate([[0, 1, 2, 66, 66, 210], [0, 70, 71, 80, 81, 82]], 1):
        packed["cu_seqlens"].copy_(torch.tensor(bounds))
        for indices in (packed["state_indices"], *saved.values()):
            indices.copy_(torch.where(indices < 0, -1, (indices + shift) % ROWS).roll(1, 0))
        packed["has_initial_state"].logical_not_()
        graph.replay()
        expected = prefill_and_verify(layer, twin, x, packed, saved)
        assert_same_results(eager.arrays(actual), eager.arrays(expected))


@pytest.mark.runners(devices=["cpu"])
@pytest.mark.parametrize("name", ["time_mix", "channel_mix", "mamba3", "mamba2", "kda"])
def test_bad_arguments(eager, name):
    layer = fresh(eager, name)
    pool, x = layer.make_pool(ROWS), eager.tensor(X[:, :2].copy())
    rows, saves = {"state_indices": [0, 1]}, {"save_indices": [[0, 2], [1, 3]]}
    with pytest.raises(RuntimeError, match="has no gradient, but an input needs one"):
        run(layer, x, pool, **tensors(eager, rows))
    for options, message in [
        (saves, "save_indices needs state_indices"),
        ({**rows, **saves, "mask": [[1, 1]] * 2}, "mask does not go with save_indices"),
        ({**rows, "mask": [1, 1]}, r"mask must be \[batch_size, seq_len\], but its shape is \[2\]"),
        ({"state_indices": [1, 1]}, "state_indices must not repeat a row"),
    ]:
        with runners.require_host(eager.host).no_grad(), pytest.raises(ValueError, match=message):
            run(layer, x, pool, **tensors(eager, options))
    assert not any(each.any() for each in copied(eager, pool))
    with pytest.raises(ValueError, match="rows must be at least 1, but is 0"):
        layer.make_pool(0)
