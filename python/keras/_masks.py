"""Keras' masks. An op skips the padded tokens, wherever they are, and passes the mask on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from .._runtime.spec import Spec
from .._runtime.tokens import time_axis
from ._host import Tensor

Tensors = dict[str, Tensor]  # by name, without the absent ones
Run = Callable[[Tensors], Tensors]

_STEP_RANKS = {"causal_conv1d_step": 2}  # of a token without a time axis, unless it is 3
_ON_ANY_ROWS = ("fused_add_norm", "fused_gated_rms_norm", "fused_squared_relu")  # with any axes


class Padding:
    """The mask of one call, from those of its inputs."""

    def __init__(self, spec: Spec, inputs: Tensors, attributes: Mapping[str, Any]) -> None:
        self.op, self.attributes = spec.public_name, attributes
        names, self.run = _RULES[spec.public_name]
        self.tokens = names.split()
        masks = {name: get_keras_mask(x) for name, x in inputs.items() if name in self.tokens}
        self.masks = {name: mask for name, mask in masks.items() if mask is not None}
        self.shapes = {name: tuple(inputs[name].shape) for name in self.masks}
        self.is_one_token = self.run is _step
        saves = inputs.get("save_indices")
        if self.is_one_token and saves is not None and tuple(saves.shape[1:]) != (1,):
            self.is_one_token, self.run = False, _saving_step
            self.tokens.append("save_indices")
        if any(0 in shape for shape in self.shapes.values()):  # there is no token to skip
            self.run = _pointwise

    def time_axis(self, name: str) -> int:
        return time_axis(self.op, name, self.attributes)

    @functools.cached_property
    def valid(self) -> Tensor:
        """[batch_size, seq_len]: the tokens that no input masks."""
        return functools.reduce(ops.logical_and, map(self._by_token, self.masks))

    def _by_token(self, name: str) -> Tensor:
        mask, shape, axis = ops.cast(self.masks[name], "bool"), self.shapes[name], 1
        if self.is_one_token:
            shape = (shape[0], 1)
            mask = ops.any(ops.reshape(mask, (ops.shape(mask)[0], 1, -1)), 2)
        else:
            axis = self.time_axis(name)
            shape = (shape[0], shape[max(axis, 1)])
        if len(mask.shape) == 4:  # it has a value for each rank and group
            mask = ops.any(mask, 3)
        if len(mask.shape) == 3:  # it has a value for each head
            mask = ops.any(mask, 1 if axis == 2 else 2)
        if len(mask.shape) != 2 or any(
            None not in sizes and sizes[0] != sizes[1]
            for sizes in zip(mask.shape, shape, strict=True)
        ):
            raise ValueError(
                f"{self.op}: the Keras mask of {name} must have a value for each token, "
                f"{list(shape)}, but its shape is {list(self.masks[name].shape)}"
            )
        return ops.transpose(mask) if axis == 0 else mask

    def pass_on(self, outputs: Tensors) -> Tensors:
        """The mask keeps its form: with or without an axis for the heads, or for a step's time."""
        given = next(iter(self.masks.values()))
        if self.op in _ON_ANY_ROWS:
            for y in outputs.values():
                set_keras_mask(y, _all_of(list(self.masks.values())))
            return outputs
        for name in outputs.keys() & self.tokens:
            y, axis = outputs[name], self.time_axis(name)
            mask = ops.transpose(self.valid) if axis == 0 else self.valid
            if self.is_one_token and len(y.shape) == _STEP_RANKS.get(self.op, 3):
                mask = mask[:, 0]
            elif len(given.shape) >= 3 and len(y.shape) == 4:
                heads = ops.expand_dims(mask, 1 if axis == 2 else 2)
                mask = ops.logical_and(heads, ops.ones_like(y[..., 0], "bool"))
            set_keras_mask(y, mask)
        return outputs

    def map(self, function: Callable[[Tensor], Tensor], tensors: Tensors) -> Tensors:
        """Applies a function of [batch_size, seq_len, ...] to the tensors that hold tokens."""

        def apply(x: Tensor, axis: int) -> Tensor:
            return function(x) if axis == 1 else _swap(function(_swap(x, axis)), axis)

        return {
            name: apply(x, self.time_axis(name)) if name in self.tokens else x
            for name, x in tensors.items()
        }

    def refuse_packed(self, inputs: Tensors) -> None:
        if "cu_seqlens" in inputs:
            raise ValueError(
                f"{self.op}: {next(iter(self.masks))} has a Keras mask, which does not go with "
                "cu_seqlens. Pack the sequences without padding and without a mask"
            )


def _swap(x: Tensor, axis: int) -> Tensor:
    return ops.swapaxes(x, 1, axis)


def _like(leading: Tensor, x: Tensor) -> Tensor:
    """With as many axes as x."""
    return leading[(..., *[None] * (len(x.shape) - len(leading.shape)))]


def _all_of(masks: list[Tensor]) -> Tensor:
    """Their conjunction, with the axes of the one that has most."""
    widest = max(masks, key=lambda mask: len(mask.shape))
    return functools.reduce(ops.logical_and, [_like(mask, widest) for mask in masks])


def _where(valid: Tensor, x: Tensor, other: Tensor | None = None) -> Tensor:
    return ops.where(_like(valid, x), x, ops.zeros_like(x) if other is None else other)


def _counts(valid: Tensor) -> Tensor:
    """How many valid tokens precede each token."""
    ones = ops.cast(valid, "int32")
    return ops.cumsum(ones, 1) - ones


def _lengths(valid: Tensor) -> Tensor:
    return ops.sum(ops.cast(valid, "int32"), 1)


def _right_padded(padding: Padding, valid: Tensor, inputs: Tensors, run: Run) -> Tensors:
    """Runs with each row's valid tokens moved to its front, and moves the outputs back."""
    behind = _lengths(valid)[:, None] + _counts(ops.logical_not(valid))
    places = ops.where(valid, _counts(valid), behind)
    order = ops.argsort(places, 1)
    inputs = padding.map(lambda x: _take(_where(valid, x), order), inputs)
    return padding.map(lambda y: _where(valid, _take(y, places)), run(inputs))


def _take(x: Tensor, times: Tensor) -> Tensor:
    rows, length, *rest = ops.shape(x)
    flat = ops.reshape(x, (rows * length, *rest))
    return ops.take(flat, times + length * ops.arange(rows, dtype="int32")[:, None], 0)


def _pointwise(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    return run(inputs)


def _rope(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    if "position_ids" in inputs:
        return run(inputs)
    padding.refuse_packed(inputs)
    return run({**inputs, "position_ids": _counts(padding.valid)})


def _rope_by_tables(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    """Tables with a batch axis hold the caller's positions, as position_ids do."""
    if "position_ids" in inputs or ("sin" in inputs and len(inputs["sin"].shape) > 2):
        return run(inputs)
    return _right_padded(padding, padding.valid, inputs, run)


def _rnn(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    valid, given = padding.valid, inputs.get("sequence_length")
    lengths = _lengths(valid)
    if given is not None:
        length = ops.shape(valid)[1]
        valid = ops.logical_and(valid, ops.arange(length, dtype="int32") < given[:, None])
        is_bad = ops.logical_or(given < 0, given > length)  # which the op then reports
        lengths = ops.where(is_bad, given, _lengths(valid))
    return _right_padded(padding, valid, {**inputs, "sequence_length": lengths}, run)


def _own_mask(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    valid, given = padding.valid, inputs.get("mask")
    if given is not None:
        valid = ops.logical_and(_like(valid, given), given != 0)
    return run({**inputs, "mask": valid})


def _trapezoid(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    """The zeros behind a row's tokens add nothing to them."""
    padding.refuse_packed(inputs)
    return _right_padded(padding, padding.valid, inputs, run)


def _saving_step(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    """Moves `save_indices` with the tokens. A masked token's becomes -1."""

    def run_moved(moved: Tensors) -> Tensors:
        return run({**moved, "save_indices": moved["save_indices"] - 1})

    inputs = {**inputs, "save_indices": inputs["save_indices"] + 1}
    return _right_padded(padding, padding.valid, inputs, run_moved)


def _step(padding: Padding, inputs: Tensors, run: Run) -> Tensors:
    valid = padding.valid[:, 0]
    if "state_indices" in inputs:
        return run({**inputs, "state_indices": ops.where(valid, inputs["state_indices"], -1)})
    inputs = {name: _where(valid, x) if name in padding.tokens else x for name, x in inputs.items()}
    return {
        name: _where(valid, y, None if name == "y" else inputs[name.removeprefix("new_")])
        for name, y in run(inputs).items()
    }


_DELTA_RULE = "r w k v a b y"
_GATED_DELTA = "q k v g beta y"
_MAMBA2 = "x dt B C z y"
_MAMBA3 = "q k v adt dt trap angles z y"
# For each op, the inputs and outputs that hold tokens, and how it skips the padded ones.
_RULES: dict[str, tuple[str, Callable[[Padding, Tensors, Run], Tensors]]] = {
    "bwd_dtrap_ddt": ("trap dt dfactor dgamma_diag ddt dtrap", _trapezoid),
    "causal_conv1d": ("x y", _own_mask),
    "causal_conv1d_step": ("x y", _step),
    "fused_add_norm": ("x residual out total", _pointwise),
    "fused_gated_rms_norm": ("x gate out", _pointwise),
    "fused_gru": ("x y", _rnn),
    "fused_lstm": ("x y cells", _rnn),
    "fused_mamba2_scan": (_MAMBA2, _own_mask),
    "fused_mamba2_step": (_MAMBA2, _step),
    "fused_mamba3_mimo_scan": (_MAMBA3, _own_mask),
    "fused_mamba3_mimo_step": (_MAMBA3, _step),
    "fused_mamba3_scan": (_MAMBA3, _own_mask),
    "fused_mamba3_split": ("x q k adt dt trap angles", _pointwise),
    "fused_mamba3_step": (_MAMBA3, _step),
    "fused_qkv_rope": ("qkv out_q out_k out_v", _rope),
    "fused_rnn_stack": ("x y cells", _rnn),
    "fused_rope": ("q k out_q out_k", _rope),
    "fused_rotary_position_embedding": ("q k v out_q out_k out_v", _rope_by_tables),
    "fused_rwkv7_gates": ("x_w x_a x_g x_v v v_first w rate g out_v", _pointwise),
    "fused_rwkv7_key": ("k rate out_k a b", _pointwise),
    "fused_rwkv7_output": ("y r k v g out", _pointwise),
    "fused_rwkv7_value": ("v v_first logit out", _pointwise),
    "fused_squared_relu": ("x out", _pointwise),
    "fused_token_shift": ("x out0 out1 out2 out3 out4 out5", _own_mask),
    "fused_trapezoid_weights": ("trap dt factor gamma", _trapezoid),
    "generalized_delta_rule": (_DELTA_RULE, _own_mask),
    "generalized_delta_rule_step": (_DELTA_RULE, _step),
    "gated_delta_rule": (_GATED_DELTA, _own_mask),
    "gated_delta_rule_step": (_GATED_DELTA, _step),
}
