"""Calls of each op that takes `sequence_group`, and what its ranks must give between them.

The loss reads every rank's y, and the state after each rank's stretch.
"""

import importlib
import itertools
from dataclasses import dataclass

import conv_cases
import delta_rule_cases
import gated_delta_cases
import mamba2_cases
import mamba3_cases
import numpy as np
import pytest
from op_test import DTYPES, TOLERANCES, Case, assert_close, is_floating, widened

_TOKENS = {"r", "w", "k", "v", "a", "b", "q", "g", "beta", "x", "dt", "B", "C", "z", "angles"}
_STATES = {"initial_state", "initial_states", "previous", "theta", "s", "k_prev", "v_prev"}
_GROUPS = {"paddle": ("_paddle.group", "PaddleGroup"), "torch": ("torch._group", "TorchGroup")}


def group_of(runner, rank, size, sent):
    """For ranks that take turns in one process. It gathers NaN from those yet to send."""
    if not runner.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot pack a summary")
    module, name = _GROUPS[runner.host]

    class OneProcess(getattr(importlib.import_module(f"seqfuse.{module}"), name)):
        def __init__(self):
            self.calls = 0

        def offsets(self, like):
            return runner.tensor(np.arange(size) - rank)

        def exchange(self, x, missing):
            self.calls += 1
            sent[self.calls, rank] = own = runner.array(x)
            return np.stack(
                [sent.get((self.calls, i), np.full_like(own, missing)) for i in range(size)]
            )

        def all_gather(self, vector):
            return runner.tensor(self.exchange(vector, np.nan))

        def all_reduce(self, x):
            return runner.tensor(self.exchange(x, 0).sum(0))

    return OneProcess()


@dataclass
class Split:
    op: str
    case: Case
    bounds: list  # of the ranks' stretches

    @property
    def wrt(self):
        return [name for name in self.case.inputs if name != "mask"]

    @property
    def stretches(self):
        return [slice(*pair) for pair in itertools.pairwise(self.bounds)]

    def axis_of(self, name):
        """That of seq_len, or None."""
        if "mamba3" in self.op and name in mamba3_cases.SCALARS:
            return 2
        if name in (*_TOKENS, "y"):
            return 2 if self.case.attrs.get("head_first") else 1
        return 1 if name == "mask" else None

    def cut(self, name, x, steps):
        axis = self.axis_of(name)
        return x if axis is None else x[(*[slice(None)] * axis, steps)].copy()

    def call(self, F, sequence_group, **tensors):
        """y and the parts of the state."""
        arguments = {**tensors, **self.case.attrs, "sequence_group": sequence_group}
        if "mamba3" in self.op:
            return mamba3_cases.call(F, self.op, **arguments)
        return getattr(F, self.op)(**arguments)

    def rounded(self, dtype):
        wide = {*_STATES, "g", *(mamba3_cases.WIDE if "mamba3" in self.op else ())}
        if self.op in ("causal_conv1d", "fused_token_shift") or dtype == "float64":
            wide = ()
        return {
            name: x.astype(np.float32 if name in wide else DTYPES[dtype]) if is_floating(x) else x
            for name, x in self.case.inputs.items()
        }

    def seeds(self, rank, outputs):
        """The gradients of a rank's outputs, which every dtype holds exactly."""
        random = np.random.default_rng(rank)
        return [(random.integers(-16, 17, x.shape) / 8).astype(x.dtype) for x in outputs]

    def run_rank(self, runner, group, rank, dtype="float64", backward=True):
        """A rank's outputs and gradients."""
        steps = self.stretches[rank]
        inputs = {name: self.cut(name, x, steps) for name, x in self.rounded(dtype).items()}
        tensors = runner.tensors(inputs, self.wrt if backward else ())
        outputs = self.call(runner.F, group, **tensors)
        arrays = runner.arrays(outputs)
        if not backward:
            return arrays, {}
        seeds = [runner.tensor(seed) for seed in self.seeds(rank, arrays)]
        grads = runner.gradients(list(outputs), [tensors[name] for name in self.wrt], seeds)
        return arrays, dict(zip(self.wrt, runner.arrays(grads), strict=True))

    def check(self, runner, results, dtype="float64"):
        """Compares the ranks' results with whole calls in float64, which mask the later ranks."""
        inputs, seq_len = widened(self.rounded(dtype)), self.bounds[-1]
        first = next(iter(inputs.values()))
        mask = inputs.get("mask", np.ones((len(first), seq_len), bool))
        expected_grads = dict.fromkeys(self.wrt, 0)

        def compare(name, actual, expected):
            assert_close(actual, expected, TOLERANCES[dtype], f"{self.op}: {name}")

        for rank, (steps, (outputs, _)) in enumerate(zip(self.stretches, results, strict=True)):
            y_seed, *state_seeds = [x.astype(np.float64) for x in self.seeds(rank, outputs)]
            padding = [(0, 0)] * y_seed.ndim
            padding[self.axis_of("y")] = steps.start, seq_len - steps.stop
            (y, *state), grads = runner.run(
                lambda **tensors: self.call(runner.F, None, **tensors),
                {**inputs, "mask": mask * (np.arange(seq_len) < steps.stop)},
                self.wrt,
                [np.pad(y_seed, padding), *state_seeds],
            )
            compare(f"rank {rank}'s y", outputs[0], self.cut("y", y, steps))
            for index, pair in enumerate(zip(outputs[1:], state, strict=True)):
                if len(state) == 4 and index == 0:  # angles, which wrap
                    pair = [np.stack([np.cos(x), np.sin(x)], -1) for x in pair]
                compare(f"part {index} of rank {rank}'s state", *pair)
            expected_grads = {name: x + grads[name] for name, x in expected_grads.items()}
        for name, expected in expected_grads.items():
            parts, axis = (
                [grads[name].astype(np.float64) for _, grads in results],
                self.axis_of(name),
            )
            actual = sum(parts) if axis is None else np.concatenate(parts, axis)
            compare(f"the gradient of {name}", actual, expected)


def make_splits(bounds, masked, key_dim=6, value_dim=5):
    """With a mask there are initial states too, and each row has a stretch without tokens."""
    seq_len, mask = bounds[-1], None
    if masked:
        mask = np.random.default_rng(0).random((2, seq_len)) < 0.8
        mask[0, : bounds[1]] = mask[1, bounds[1] : bounds[2]] = False
    mamba, delta = (2, seq_len, 4, value_dim, key_dim), (2, seq_len, 2, 4, key_dim, value_dim)
    final = {"mask": mask, "output_final_state": True}
    shift = conv_cases.make_case((2, seq_len, 5), 2, False, masked, mask).inputs
    shift["mu"] = shift.pop("weight")[:, 0].copy()
    if masked:
        shift["previous"] = shift.pop("initial_state")[..., 0].copy()
    slow = -np.geomspace(0.1, 3, 5) / seq_len  # log decays with which every rank matters
    cases = {
        "generalized_delta_rule": delta_rule_cases.make_case(
            (2, seq_len, 3, key_dim, value_dim),
            1 if masked else None,
            d=np.exp(slow),
            mask=mask,
            head_first=masked,
        ),
        "gated_delta_rule": gated_delta_cases.make_case(
            delta, False, masked, log_decay=slow, mask=mask, use_qk_l2norm_in_kernel=True
        ),
        "gated_delta_rule per channel": gated_delta_cases.make_case(
            delta, True, masked, log_decay=slow, mask=mask, state_v_first=True
        ),
        "fused_mamba2_scan": mamba2_cases.make_case(
            (2, seq_len, 8, value_dim, key_dim),  # with few heads, dt_bias's sums may all cancel
            masked,
            2,
            without=() if masked else ("z",),
            mask=mask,
            return_final_states=True,
        ),
        "fused_mamba3_scan": mamba3_cases.make_case(mamba, masked, 2, **final),
        "fused_mamba3_mimo_scan": mamba3_cases.make_case(
            mamba, masked, 2, without=() if masked else ("norm_weight",), rank=3, **final
        ),
        "causal_conv1d": conv_cases.make_case((2, seq_len, 5), state=masked, **final),
        "fused_token_shift": Case(shift),
    }
    return {name: Split(name.split()[0], case, bounds) for name, case in cases.items()}
