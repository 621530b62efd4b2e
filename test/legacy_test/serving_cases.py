"""The five scans behind one interface, for the tests of what they all do for serving."""

from dataclasses import dataclass, field

import delta_rule_cases
import gated_delta_cases
import mamba2_cases
import mamba3_cases
import numpy as np
from op_test import DTYPES, is_floating, widened
from reference import gated_delta, mamba2, mamba3, rwkv7

HEADS = 2


@dataclass
class Scan:
    op: str
    step: str
    reference: object
    make: object  # takes (batch_size, seq_len), key_dim and value_dim, and gives a Case with states
    time_axes: dict
    states: tuple = ("initial_state",)
    wide: tuple = ()  # other inputs that are never half
    flag: str = "output_final_state"
    attrs: dict = field(default_factory=dict)

    def inputs(self, dtype, leading, dims=(8, 16)):
        """Rounded inputs without states. `dims` are key_dim and value_dim."""
        inputs = self.make(leading, *dims).inputs
        return {
            name: x.astype(DTYPES[state_dtype(dtype) if name in self.wide else dtype])
            for name, x in inputs.items()
            if name not in self.states
        }

    def pool(self, dtype, rows, dims=(8, 16)):
        inputs = self.make((rows, 1), *dims).inputs
        return {name: inputs[name].astype(DTYPES[dtype]) for name in self.states}

    def cut(self, inputs, row, steps):
        """One row's tokens in a slice of the steps, as a batch of their own."""
        return {
            name: x[row : row + 1][(slice(None),) * self.axis(name) + (steps,)].copy()
            if self.axis(name)
            else x
            for name, x in inputs.items()
        }

    def axis(self, name):
        return {**self.time_axes, "mask": 1}.get(name)

    def poison(self, inputs, where):
        """Puts NaN into the tokens at an index into [batch_size, seq_len]."""
        for name, axis in self.time_axes.items():
            if name in inputs:
                inputs[name].swapaxes(1, axis)[where] = np.nan

    def expected(self, inputs, state):
        """y and the final state's parts, in float64."""
        return self.reference(**widened({**inputs, **state}), **self.attrs, **{self.flag: True})[0]

    def call(self, F, is_step=False, **arguments):
        """A flat tuple of y, the state's parts and any snapshots' parts."""
        parts = [arguments.pop(name) for name in self.states if name in arguments]
        state = (parts if len(self.states) > 1 else parts[0]) if parts else None
        key = "initial_states" if "mamba2" in self.op else "initial_state"
        given = {"state": state} if is_step else {key: state, self.flag: True}
        op = getattr(F, self.step if is_step else self.op)
        results = op(**arguments, **given, **self.attrs)
        return tuple([x for y in results for x in (y if isinstance(y, tuple) else (y,))])

    def run(self, runner, inputs, **options):
        F, call = runner.F, self.call
        updated = self.states if "state_indices" in inputs else ()
        return runner.run_in_place(lambda **x: call(F, **x, **options), inputs, updated)


def state_dtype(dtype):
    return "float64" if dtype == "float64" else "float32"


def rows_of(pool, row, is_fresh=False):
    return {name: x[row : row + 1] * x.dtype.type(not is_fresh) for name, x in pool.items()}


def floating(inputs):
    return [name for name, x in inputs.items() if is_floating(x)]


def _gated(per_channel, **attrs):
    attrs = {**gated_delta_cases.FUSED, **attrs}
    return Scan(
        "gated_delta_rule",
        "gated_delta_rule_step",
        gated_delta.gated_delta_rule,
        lambda leading, *dims: gated_delta_cases.make_case(
            (*leading, 1, HEADS, *dims), per_channel, **attrs
        ),
        dict.fromkeys(gated_delta_cases.TOKENS, 1),
        attrs=attrs,
    )


def _mamba3(name, **options):
    return Scan(
        f"{name}_scan",
        f"{name}_step",
        getattr(mamba3, f"{name}_scan"),
        lambda leading, *dims: mamba3_cases.make_case(
            (*leading, HEADS, *dims[::-1]), True, **options
        ),
        dict.fromkeys(mamba3_cases.TOKENS, 1) | dict.fromkeys(mamba3_cases.SCALARS, 2),
        mamba3.STATE,
        ("adt", "dt", "angles"),
    )


SCANS = {
    "rwkv7": Scan(
        "generalized_delta_rule",
        "generalized_delta_rule_step",
        rwkv7.generalized_delta_rule,
        lambda leading, *dims: delta_rule_cases.make_case((*leading, HEADS, *dims), leading[0]),
        dict.fromkeys("rwkvab", 1),
    ),
    "gated": _gated(False),
    "kda": _gated(True, state_v_first=True),
    "mamba2": Scan(
        "fused_mamba2_scan",
        "fused_mamba2_step",
        mamba2.fused_mamba2_scan,
        lambda leading, *dims: mamba2_cases.make_case((*leading, HEADS, *dims[::-1]), True),
        dict.fromkeys(mamba2_cases.TOKENS, 1),
        ("initial_states",),
        flag="return_final_states",
        attrs={"dt_softplus": True},
    ),
    "mamba3": _mamba3("fused_mamba3"),
    "mimo": _mamba3("fused_mamba3_mimo", rank=3, without=["norm_weight"]),
}
