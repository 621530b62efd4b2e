"""When the fallback runs, and what it does with unread indices. The op tests do the rest."""

import numpy as np
import pytest
import runners
from op_test import assert_close, normal
from processes import run
from reference import rope

from seqfuse import _fallback

forced = pytest.mark.runners(modes=["fallback"])
Q = normal(2, 3, 2, 8).astype("float32")


def test_it_warns_once_and_is_forced_by_the_environment():
    runners.require_host("torch")
    code = (
        "import torch, warnings; from seqfuse.torch import functional as F; "
        "warnings.simplefilter('always'); x = torch.ones(1, 1, 1, 2, requires_grad=True); "
        "print(F.fused_rope(x, style='half')[0].grad_fn); F.fused_trapezoid_weights(x[0], x[0])"
    )
    output, errors = run("-c", code, SEQFUSE_FALLBACK="1")
    assert "Clone" in output
    assert errors.count("runs in the framework's own ops, which is slow") == 1


@pytest.mark.runners(hosts=["torch", "jax"], modes=["eager"], devices=["cpu"])
def test_a_device_without_kernels_takes_it(runner, monkeypatch):
    """Paddle decides when it is imported, so test_paddle_host.py has its test."""
    target, value = {
        "torch": ("seqfuse.torch._op._KERNEL_DEVICES", ("meta",)),
        "jax": ("jax.default_backend", lambda: "tpu"),
    }[runner.host]
    monkeypatch.setattr(target, value)
    monkeypatch.setattr(_fallback, "_warned", False)
    with pytest.warns(RuntimeWarning, match="fused_rope runs in .*: SeqFuse has no kernels for"):
        actual, _ = runner.call("fused_rope", Q, style="half")
    assert_close(actual, rope.fused_rope(Q.astype(float), style="half")[0][0], 1e-5)


@forced
def test_an_op_without_one_says_so(runner, monkeypatch):
    monkeypatch.delitem(_fallback._FUNCTIONS, "fused_rope")
    with pytest.raises(NotImplementedError, match=r"fused_rope has no kernel .* and no fallback"):
        runner.call("fused_rope", Q, style="half")


@forced
@pytest.mark.parametrize("bounds", [[0, 1, 6], [1, 2, 3], [0, 4, 3], [0, -(2**30), 3]])
def test_bad_bounds_that_it_cannot_read_give_nan(runner, bounds, monkeypatch):
    monkeypatch.setattr(_fallback.Call, "check", lambda *_: None)
    x, packed = Q[:1], {"cu_seqlens": np.array(bounds)}
    outputs = [
        runner.call("fused_rope", x, style="half", **packed)[0],
        *runner.call("generalized_delta_rule", *[x] * 6, **packed),
        *runner.call("gated_delta_rule", *[x] * 4, x[..., 0], output_final_state=True, **packed),
        *runner.call(
            "fused_mamba2_scan",
            x,
            x[..., 0],
            x[0, 0, :, 0],
            x,
            x,
            return_final_states=True,
            **packed,
        ),
        *runner.call("causal_conv1d", x[:, :, 0], x[0, :2, 0].T, output_final_state=True, **packed),
        *runner.call("fused_token_shift", x[:, :, 0], x[0, 0, 0], **packed),
        *runner.call("fused_trapezoid_weights", *[x[..., 0].swapaxes(1, 2)] * 2, **packed),
    ]
    assert all(np.isnan(y).all() for y in outputs)


@forced
def test_bad_indices_that_it_cannot_read_spoil_only_their_rows(runner, monkeypatch):
    monkeypatch.setattr(_fallback.Call, "check", lambda *_: None)
    table, weights = Q[0, :, 0], [Q.reshape(12, 8), Q.reshape(24, 4)[:12]]
    ids, pool = np.array([[9, 9, -1], [0, 1, 2]]), np.ones((3, 2, 8, 8), "float32")
    outputs = [
        runner.call("fused_rotary_position_embedding", Q, sin=table, cos=table, position_ids=ids)[
            0
        ],
        runner.call("fused_gru", Q[:, :, 0], *weights, sequence_length=np.array([4, 2]))[0],
    ]
    step = runner.F.generalized_delta_rule_step
    y, after = runner.run_in_place(
        lambda x, pool, rows: step(*[x] * 6, pool, state_indices=rows),
        {"x": Q[:, 0], "pool": pool, "rows": np.array([7, 1])},
        ["pool"],
    )
    for output in (*outputs, y):
        assert np.isnan(output[0]).all()
        assert np.isfinite(output[1]).all()
    np.testing.assert_array_equal(after[[0, 2]], pool[[0, 2]])


@pytest.mark.slow
@pytest.mark.runners(hosts=["paddle", "torch"], modes=["fallback"])
def test_it_works_in_a_compiled_program(runner):
    def function(q):
        r, _ = runner.F.fused_rope(q, style="half")
        return runner.F.generalized_delta_rule(r, q, q, q, q, q)

    arguments = function, {"q": Q / 3}, ["q"], [Q, None]
    compiled = runner.run_compile if runner.host == "torch" else runner.run_to_static
    (actual, grads), (expected, wanted) = compiled(*arguments), runner.run_eager(*arguments)
    assert_close(actual[0], expected[0], 1e-5)
    assert_close(grads["q"], wanted["q"], 1e-5)
