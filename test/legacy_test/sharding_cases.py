"""A call of each op in float64, and how a model that is split by batch or heads shards it."""

import functools
from dataclasses import dataclass

import conv_cases
import delta_rule_cases
import gated_delta_cases
import mamba2_cases
import mamba3_cases
import numpy as np
import rnn_cases

_random = np.random.default_rng(5)


@dataclass
class Sharded:
    call: object  # takes `F` and the tensors, and returns a tuple
    inputs: dict
    batch: dict  # the axis of each input that has the batch
    heads: dict  # the same for the heads, or whatever a tensor-parallel layer splits

    @property
    def differentiable(self):
        constant = ("sin", "cos")
        return [k for k, x in self.inputs.items() if x.dtype.kind == "f" and k not in constant]


def _op(name, **attrs):
    def call(F, **tensors):
        outputs = getattr(F, name)(**tensors, **attrs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    return call


def _normal(names, *shape):
    return {name: _random.standard_normal(shape) for name in names.split()}


def _at(axis, names):
    return dict.fromkeys(names.split(), axis)


def _mamba3(op, seq_len, groups, angle_heads, **attrs):
    inputs = mamba3_cases.make_case((2, seq_len, 4, 3, 8), True, groups).inputs
    inputs["angles"] = inputs["angles"][:, :, :angle_heads].copy()
    tokens = "v z" + " q k" * (groups > 1) + " angles" * (angle_heads > 1)
    return Sharded(
        functools.partial(mamba3_cases.call, op=op, **attrs),
        inputs,
        _at(0, "q k v adt dt trap angles z theta s k_prev v_prev"),
        _at(2, tokens) | _at(1, "adt dt trap theta s k_prev v_prev") | _at(0, "q_bias k_bias d"),
    )


def _mamba2(op, case):
    inputs = case.inputs
    state = "state" if "state" in inputs else "initial_states"
    axis = inputs["x"].ndim - 2
    tokens = "x dt z" + " B C" * (inputs["B"].shape[axis] > 1)
    return Sharded(
        _op(op, **case.attrs),
        inputs,
        _at(0, f"x dt B C z {state}" + " mask" * ("mask" in inputs)),
        _at(axis, tokens) | _at(1, state) | _at(0, "A D dt_bias"),
    )


def _mimo(op, seq_len, groups, **options):
    case = mamba3_cases.make_case((2, seq_len, 4, 3, 8), True, groups, rank=2, **options)
    return Sharded(
        functools.partial(mamba3_cases.call, op=op, **case.attrs),
        case.inputs,
        _at(0, "q k v adt dt trap angles z theta s k_prev v_prev" + " mask" * ("mask" in options)),
        _at(3, "q k" * (groups > 1))
        | _at(2, "v z angles k_prev")
        | _at(1, "adt dt trap theta s v_prev")
        | _at(0, "q_bias k_bias d mimo_v mimo_z mimo_out norm_weight"),
    )


def _gated_delta(op, case, axis):
    """`axis` is that of the tokens' heads."""
    state = "state" if "state" in case.inputs else "initial_state"
    tokens = "v g beta" + " q k" * (case.inputs["q"].shape[axis] > 1)
    return Sharded(
        _op(op, **case.attrs, **gated_delta_cases.FUSED),
        {
            **case.inputs,
            **_normal("A_log", 4),
            **_normal("dt_bias", np.prod(case.inputs["g"].shape[axis:])),
        },
        _at(0, f"q k v g beta {state}" + " mask" * ("mask" in case.inputs)),
        _at(axis, tokens) | _at(1, state) | _at(0, "A_log dt_bias"),
    )


_RULE = "r w k v a b"
_IDS = _random.integers(0, 9, (4, 5))
_MAMBA2_STEP = mamba2_cases.step_case((2, 1, 4, 3, 8), True, wide_D=True)
_MAMBA2_STEP.inputs = mamba2_cases.cut(_MAMBA2_STEP.inputs, 0)

CASES = {
    "rope": Sharded(
        _op("fused_rope", style="half"),
        {
            **_normal("q", 4, 5, 6, 8),
            **_normal("k", 4, 5, 2, 8),
            **_normal("q_norm k_norm", 8),
            "position_ids": _IDS[:1],
            "offset": _IDS[:, 0].copy(),
        },
        _at(0, "q k offset"),
        _at(2, "q k"),
    ),
    "qkv_rope": Sharded(
        _op("fused_qkv_rope", num_heads=2, num_kv_heads=1, style="half"),
        {**_normal("qkv", 4, 5, 32), **_normal("q_norm", 8), "position_ids": _IDS},
        _at(0, "qkv position_ids"),
        {},
    ),
    "rope_batch_tables": Sharded(
        _op("fused_rotary_position_embedding"),
        {**_normal("q", 4, 5, 2, 8), **_normal("sin cos", 4, 5, 1, 8)},
        _at(0, "q sin cos"),
        _at(2, "q"),
    ),
    "rope_tables": Sharded(
        _op("fused_rotary_position_embedding", time_major=True),
        {**_normal("q v", 5, 4, 2, 8), **_normal("sin cos", 9, 8), "position_ids": _IDS},
        _at(1, "q v") | _at(0, "position_ids"),
        _at(2, "q v"),
    ),
    "lstm": Sharded(
        _op("fused_lstm", time_major=True, return_cells=True),
        rnn_cases.make_case("lstm", (4, 5, 3, 6), None, [5, 2, 0, 4], time_major=True).inputs,
        _at(1, "x") | _at(0, "initial_h initial_c sequence_length"),
        {},
    ),
    "rnn_stack": Sharded(
        lambda F, **x: rnn_cases.call_stack(F, **x, bidirectional=True, return_cells=True),
        rnn_cases.make_stack(
            "lstm", (4, 5, 3, 6), 2, None, [5, 2, 0, 4], bidirectional=True
        ).inputs,
        _at(0, "x sequence_length") | _at(1, "initial_h initial_c"),
        {},
    ),
    "gru": Sharded(
        _op("fused_gru"), rnn_cases.make_case("gru", (4, 5, 3, 6)).inputs, _at(0, "x initial_h"), {}
    ),
    "delta_rule": Sharded(
        _op("generalized_delta_rule"),
        delta_rule_cases.make_case((2, 5, 4, 6, 6), 1, mask=_IDS[:2] > 2).inputs,
        _at(0, f"{_RULE} mask"),
        _at(2, _RULE) | _at(1, "initial_state"),
    ),
    "delta_rule_packed": Sharded(
        _op("generalized_delta_rule", head_first=True),
        delta_rule_cases.make_case(
            (1, 6, 4, 6, 3), 2, cu_seqlens=[0, 2, 6], head_first=True
        ).inputs,
        {},
        _at(1, f"{_RULE} initial_state"),
    ),
    "delta_rule_step": Sharded(
        _op("generalized_delta_rule_step"),
        {**_normal(_RULE, 2, 4, 6), **_normal("state", 2, 4, 6, 6)},
        _at(0, f"{_RULE} state"),
        _at(1, f"{_RULE} state"),
    ),
    "token_shift": Sharded(
        _op("fused_token_shift"),
        {**_normal("x", 2, 5, 6), **_normal("mu", 1, 1, 6), **_normal("previous", 2, 6)},
        _at(0, "x previous"),
        _at(2, "x mu") | _at(1, "previous"),
    ),
    "conv": Sharded(
        _op("causal_conv1d", activation="silu", output_final_state=True),
        {**conv_cases.make_case((2, 5, 6)).inputs, "mask": _IDS[:2] > 2},
        _at(0, "x initial_state mask"),
        _at(2, "x") | _at(1, "initial_state") | _at(0, "weight bias"),
    ),
    "conv_step": Sharded(
        _op("causal_conv1d_step", activation="silu"),
        conv_cases.step_case((2, 6)).inputs,
        _at(0, "x state"),
        _at(1, "x state") | _at(0, "weight bias"),
    ),
    "rwkv7_key": Sharded(
        _op("fused_rwkv7_key"),
        {**_normal("k rate", 2, 5, 4, 6), **_normal("k_k k_a", 4, 6)},
        _at(0, "k rate"),
        _at(2, "k rate") | _at(0, "k_k k_a"),
    ),
    "rwkv7_output": Sharded(
        _op("fused_rwkv7_output"),
        {**_normal("y r k v g", 2, 5, 4, 6), **_normal("r_k weight bias", 4, 6)},
        _at(0, "y r k v g"),
        _at(2, "y r k v g") | _at(0, "r_k weight bias"),
    ),
    "rwkv7_value": Sharded(
        _op("fused_rwkv7_value"),
        {**_normal("v v_first logit", 2, 5, 4, 6), **_normal("v0", 4, 6)},
        _at(0, "v v_first logit"),
        _at(2, "v v_first logit") | _at(0, "v0"),
    ),
    "squared_relu": Sharded(
        _op("fused_squared_relu"), _normal("x", 2, 5, 6), _at(0, "x"), _at(2, "x")
    ),
    "add_norm": Sharded(
        _op("fused_add_norm"),
        {**_normal("x residual", 2, 4, 6), **_normal("weight bias", 6)},
        _at(0, "x residual"),
        _at(1, "x residual"),
    ),
    "mamba3_split": Sharded(
        _op("fused_mamba3_split"),
        {**_normal("x", 2, 5, 16), **_normal("dt_bias", 2), **_normal("k_weight q_weight", 4)},
        _at(0, "x"),
        {},
    ),
    "trapezoid": Sharded(
        _op("fused_trapezoid_weights"),
        _normal("trap dt", 2, 4, 5),
        _at(0, "trap dt"),
        _at(1, "trap dt"),
    ),
    "gated_norm": Sharded(
        _op("fused_gated_rms_norm"),
        {**_normal("x gate", 2, 5, 4, 6), **_normal("weight", 6)},
        _at(0, "x gate"),
        _at(2, "x gate"),
    ),
    "gated_norm_groups": Sharded(
        _op("fused_gated_rms_norm", norm_before_gate=False, group_size=3),
        {**_normal("x gate", 2, 5, 6), **_normal("weight", 6)},
        _at(0, "x gate"),
        {},
    ),
    "mamba3": _mamba3("fused_mamba3_scan", 6, 1, 1, output_final_state=True),
    "mamba3_groups": _mamba3("fused_mamba3_scan", 6, 2, 4),
    "mamba3_step": _mamba3("fused_mamba3_step", 1, 1, 4),
    "mamba3_mimo": _mimo(
        "fused_mamba3_mimo_scan", 5, 2, mask=_IDS[:2] > 2, output_final_state=True
    ),
    "mamba3_mimo_step": _mimo("fused_mamba3_mimo_step", 1, 1),
    "mamba2": _mamba2(
        "fused_mamba2_scan",
        mamba2_cases.make_case(
            (2, 5, 4, 3, 8), True, 2, mask=_IDS[:2] > 2, return_final_states=True
        ),
    ),
    "mamba2_step": _mamba2("fused_mamba2_step", _MAMBA2_STEP),
    "gated_delta": _gated_delta(
        "gated_delta_rule", gated_delta_cases.make_case((2, 5, 2, 4, 6, 3), mask=_IDS[:2] > 2), 2
    ),
    "gated_delta_per_channel": _gated_delta(
        "gated_delta_rule", gated_delta_cases.make_case((2, 5, 1, 4, 6, 3), True), 2
    ),
    "gated_delta_step": _gated_delta(
        "gated_delta_rule_step", gated_delta_cases.step_case((2, 2, 4, 6, 3)), 1
    ),
    "gated_delta_step_per_channel": _gated_delta(
        "gated_delta_rule_step", gated_delta_cases.step_case((2, 4, 4, 6, 3), True, True), 2
    ),
}
