"""What the JAX host adds to the op tests: sharding, batching, saving less, and its defaults."""

import functools
import re

import numpy as np
import pytest
import runners
import sharding_cases
from op_test import assert_close, normal
from processes import run
from reference import rope

jax = runners.require_host("jax")

import jax.numpy as jnp  # noqa: E402
from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from runners.jax_runner import with_gradients  # noqa: E402

import seqfuse  # noqa: E402
import seqfuse.jax as F  # noqa: E402

MOVES = re.compile("all-gather|all-to-all|collective-permute")


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(kind, sizes=(2, 2)):
    return jax.make_mesh(sizes, ("batch", "heads"), (kind, kind), devices=jax.devices("cpu"))


def loss_and_grads(case, tensors):
    def loss(floating):
        outputs = case.call(F, **{**tensors, **floating})
        return sum(jnp.sum(y * y) for y in outputs if y is not None)

    return jax.value_and_grad(loss)({name: tensors[name] for name in case.differentiable})


def assert_same(actual, expected):
    jax.tree.map(lambda x, y: assert_close(np.asarray(x), np.asarray(y), 1e-9), actual, expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", sharding_cases.CASES)
def test_sharded_inputs_are_computed_where_they_lie(name, kind):
    case, mesh = sharding_cases.CASES[name], mesh_of(kind)

    def placed(key, x):
        entries = [None] * x.ndim
        for dimension, axes in (("batch", case.batch), ("heads", case.heads)):
            if key in axes:
                entries[axes[key]] = dimension
        return jax.device_put(x, NamedSharding(mesh, P(*entries)))

    function = jax.jit(functools.partial(loss_and_grads, case))
    expected = function(case.inputs)
    with jax.set_mesh(mesh):
        tensors = {key: placed(key, x) for key, x in case.inputs.items()}
        compiled = function.lower(tensors).compile()
        assert not MOVES.search(compiled.as_text())
        assert_same(compiled(tensors), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("entries", [P(None, "batch"), P(None, None, ("heads", "batch"))], ids=str)
def test_what_cannot_be_split_is_gathered(kind, entries):
    """Neither a scan's tokens, nor two groups over four devices."""
    case, mesh = sharding_cases.CASES["mamba3_groups"], mesh_of(kind)
    expected = loss_and_grads(case, case.inputs)
    tensors = {**case.inputs, "v": jax.device_put(case.inputs["v"], NamedSharding(mesh, entries))}
    with jax.set_mesh(mesh):
        assert_same(jax.jit(functools.partial(loss_and_grads, case))(tensors), expected)


def test_a_sharded_array_works_outside_jit_and_any_mesh_context():
    q = normal(4, 3, 2, 8)
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharding = NamedSharding(mesh_of(kind), P("batch", None, "heads"))
        turned, _ = F.fused_rope(jax.device_put(q, sharding), style="half")
        assert turned.sharding.is_equivalent_to(sharding, 4)
        assert_close(np.asarray(turned), rope.fused_rope(q, style="half")[0][0], 1e-9)


def test_one_sequence_split_over_devices():
    """Each device turns its tokens by `offset`, and the state is handed round."""
    tokens = {name: 0.5 * normal(2, 12, 2, 4) for name in "rwkvab"}
    mesh = jax.make_mesh([4], ["time"], (AxisType.Auto,), devices=jax.devices("cpu"))

    def layer(x, offset, state):
        r, k = F.fused_rope(x["r"], x["k"], style="half", offset=offset)
        return F.generalized_delta_rule(r, x["w"], k, x["v"], x["a"], x["b"], state)

    def on_device(x):
        rank, state, y = jax.lax.axis_index("time"), None, 0
        for turn in range(4):
            own, after = layer(x, rank * x["r"].shape[1], state)
            y = jnp.where(rank == turn, own, y)
            state = jax.lax.ppermute(after, "time", [(turn, (turn + 1) % 4)])
        return y

    split = jax.shard_map(on_device, mesh=mesh, in_specs=P(None, "time"), out_specs=P(None, "time"))
    actual, expected = (
        jax.jit(jax.value_and_grad(lambda x, f=function: jnp.sum(f(x) ** 2)))(tokens)
        for function in (split, lambda x: layer(x, 0, None)[0])
    )
    assert_same(actual, expected)


def calls_in(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return re.findall(r'= (.*) custom-call\(.*custom_call_target="seqfuse_(\w+)"', text), text


def test_vmap_makes_one_call_where_it_can():
    q, weight = normal(3, 2, 5, 2, 8), normal(3, 8)
    rotate = jax.vmap(lambda q, weight: F.fused_rope(q, q_norm=weight, style="half")[0], (0, None))
    assert "while" not in calls_in(rotate, q, weight[0])[1]
    for example, actual in zip(q, rotate(q, weight[0]), strict=True):
        expected = rope.fused_rope(example, q_norm=weight[0], style="half")[0][0]
        assert_close(np.asarray(actual), expected, 1e-9)


@pytest.mark.parametrize("name", sharding_cases.CASES)
def test_nested_vmap_with_shared_inputs_gives_each_examples_gradients(name):
    case = sharding_cases.CASES[name]
    first = case.differentiable[0]

    def one(x):
        return loss_and_grads(case, {**case.inputs, first: x})

    examples = np.multiply.outer([[1, 0.5], [-1, 0.3]], case.inputs[first])
    actual = jax.jit(jax.vmap(jax.vmap(one), 1))(examples)
    assert_same(jax.tree.map(lambda x: x[1, 0], actual), one(examples[0, 1]))


def test_only_a_differentiated_call_saves():
    x, weights = jnp.ones((2, 3, 4)), (jnp.ones((28, 4)), jnp.ones((28, 7)))
    for transform, saves in ((lambda f: f, False), (jax.grad, True)):
        calls, _ = calls_in(transform(lambda x: F.fused_lstm(x, *weights)[0].sum()), x)
        (results,) = [results for results, op in calls if op == "fused_lstm"]
        assert ("[2,3,35]" in results) == saves


def test_second_derivatives():
    q, direction = normal(2, 3, 2, 8), normal(2, 3, 2, 8)

    def along(**options):
        gradient = jax.grad(lambda q: jnp.sum(F.fused_rope(q, style="half", **options)[0] ** 2))
        return jax.grad(lambda q: jnp.vdot(gradient(q), direction))(q)

    assert_close(np.asarray(along(offset=3)), 2 * direction, 1e-9)
    with pytest.raises(RuntimeError, match="fused_rope: this call has no second derivative"):
        along(q_norm=normal(8))


def test_a_scan_has_no_second_derivative():
    x, weights = jnp.ones((2, 3, 4)), (jnp.ones((21, 4)), jnp.ones((21, 7)))
    gradient = jax.grad(lambda x: jnp.sum(F.fused_gru(x, *weights)[0] ** 2))
    with pytest.raises(RuntimeError, match="fused_gru: this call has no second derivative"):
        jax.grad(lambda x: gradient(x).sum())(x)


def test_a_donated_pool_is_updated_without_a_copy():
    tokens, pool = [jnp.ones((2, 3, 8))] * 6, jnp.zeros((5, 3, 8, 8))
    step = functools.partial(F.generalized_delta_rule_step, state_indices=jnp.array([4, 1]))
    address = pool.unsafe_buffer_pointer()
    _, after = jax.jit(step, donate_argnums=6)(*tokens, pool)
    assert after.unsafe_buffer_pointer() == address
    assert np.asarray(after).any((1, 2, 3)).tolist() == [False, True, False, False, True]


@pytest.mark.parametrize("forced", [False, True], ids=["kernel", "fallback"])
def test_positions_are_exact_without_float64(forced):
    q, options = normal(1, 3, 2, 64).astype("float32"), {"inv_freq": np.geomspace(1, 1e-4, 32)}
    options |= {"style": "half", "position_ids": np.array([[2**20, 2**30, -77777]], "int32")}
    with jax.enable_x64(False), seqfuse.force_fallback(forced):
        (actual, _), _ = with_gradients(
            functools.partial(F.fused_rope, **options), [], {"q": q}, []
        )
    assert_close(np.asarray(actual), rope.fused_rope(q.astype(float), **options)[0][0], 1e-5)


def test_symbolic_shapes_come_from_infermeta():
    batch_size, seq_len = jax.export.symbolic_shape("batch_size, seq_len")
    qkv = jax.ShapeDtypeStruct((batch_size, seq_len, 64), "float32")
    q, k, _ = jax.eval_shape(lambda x: F.fused_qkv_rope(x, 4, 2, style="half"), qkv)
    assert (q.shape, k.shape) == ((batch_size, seq_len, 4, 8), (batch_size, seq_len, 2, 8))


def test_a_fresh_process_with_one_device_and_no_float64():
    code = (
        "import jax, seqfuse.jax as F; "
        "print(jax.grad(lambda q: F.fused_rope(q, style='half')[0].sum())"
        "(jax.numpy.ones((1, 1, 1, 2))).sum())"
    )
    assert run("-c", code)[0].strip() == "2.0"


WIDE = np.array([2**32], "int64")
Q, X = np.ones((1, 1, 1, 2), "float32"), np.ones((1, 1, 2), "float32")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (
            "fused_rope: position_ids",
            lambda: F.fused_rope(Q, style="half", position_ids=WIDE[None]),
        ),
        ("fused_rope: offset", lambda: F.fused_rope(Q, style="half", offset=[2**32])),
        ("fused_rope: offset", lambda: F.fused_rope(Q, style="half", offset=-WIDE)),
        (
            "fused_token_shift: cu_seqlens",
            lambda: F.fused_token_shift(X, X, cu_seqlens=np.array([0, 2**32 + 1])),
        ),
        (
            "fused_gru: sequence_length",
            lambda: F.fused_gru(X, *np.ones((2, 6, 2), "float32"), sequence_length=WIDE),
        ),
        (
            "generalized_delta_rule_step: state_indices",
            lambda: F.generalized_delta_rule_step(*[X] * 6, Q * Q.mT, state_indices=WIDE),
        ),
    ],
)
def test_integers_that_need_x64_are_refused_without_it(name, call):
    with jax.enable_x64(False):
        for function in (call, jax.jit(call)):
            with pytest.raises(ValueError, match=f"^{name}s? must fit in int32 .* -?42949672"):
                function()


@pytest.mark.parametrize(("x64", "position"), [(False, 2**31 - 1), (True, 2**32)])
def test_int64_positions_that_fit_give_their_angle(x64, position):
    expected = rope.fused_rope(Q.astype(float), style="half", offset=position)[0][0]
    with jax.enable_x64(x64):
        for options in ({"position_ids": np.array([[position]])}, {"offset": [position]}):
            assert_close(np.asarray(F.fused_rope(Q, style="half", **options)[0]), expected, 1e-5)
