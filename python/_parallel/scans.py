"""Runs a scan on all ranks at once.

The state after a stretch is an affine function of the state before it. Each rank finds that
function, its summary, and all ranks gather them. Chaining the earlier ranks' summaries gives a rank
the state from which its ordinary scan starts. The backward pass does the same in reverse, which
gives the ordinary backward op the gradient of its final state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._fallback.arrays import Tensor
from .._runtime.specs import SPECS
from . import mamba3
from .group import Group


def scan(group: Group, ops: Any, op: str, tensors: Sequence[Any], attrs: Sequence[Any]) -> Any:
    """Returns y and the parts of the state after this rank's stretch.

    `ops` has the bindings, and `attrs` must ask for the final state.
    """
    with group.without_autocast():
        return _Scan(group, ops, op, attrs).run(list(tensors))


class _Scan:
    def __init__(self, group: Group, ops: Any, op: str, attrs: Sequence[Any]) -> None:
        self._group, self._ops, self._op, self._attrs = group, ops, op, attrs
        self._spec = spec = SPECS[op]
        self._is_mamba3 = "theta" in spec.inputs
        self._state = slice(-6 if self._is_mamba3 else -3, -2)  # before mask and cu_seqlens
        self._keys_first = not dict(zip(spec.attrs, attrs, strict=True)).get("state_v_first", True)

    def run(self, tensors: list[Any]) -> Sequence[Tensor]:
        group, host = self._group, self._ops.host
        self._spec.check_inputs(tensors, host.is_tensor, "a tensor")
        offsets, initial = group.offsets(tensors[0]), tensors[self._state]
        is_first = None if initial[0] is None else offsets[:1] == 0
        if is_first is not None:
            tensors[self._state] = [group.where(is_first, part) for part in initial]

        transitions, *states = group.gather(self._summary(self._detached(tensors), None, None))
        if self._is_mamba3:
            theta, s, *previous = states
            mimo_v = self._mimo_v(self._detached(tensors))
            s, theta, *previous = self._chain(offsets, transitions, s, (theta, *previous, mimo_v))
            before = [theta, s, *previous]
        else:
            before = [self._chain(offsets, transitions, states[0])[0]]
        if is_first is not None:
            before = [group.where(is_first, *pair) for pair in zip(initial, before, strict=True)]

        tensors[self._state] = before
        outputs = getattr(self._ops, self._op)(*tensors, *self._attrs)
        if not host.expects_backward(tensors):
            return outputs  # type: ignore[no-any-return]
        # The caller may change the final state in place, so these are copies.
        after = [group.xp.detach(x) * 1 for x in outputs[2:]] if self._is_mamba3 else []
        saved = [offsets, transitions, *self._detached(tensors), *after]
        return group.with_backward(self._backward, saved, outputs)

    def _backward(self, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """Adds the later ranks' share to the gradient of the final state."""
        group, count = self._group, len(self._spec.inputs)
        (offsets, transitions), tensors, after = saved[:2], saved[2 : 2 + count], saved[2 + count :]
        y_grad, *state_grads = grads

        def chain(summaries: Tensor) -> Tensor:
            return self._chain(offsets, transitions, summaries, reverse=True)[0]

        with group.without_autocast():
            own = self._summary(tensors, y_grad, state_grads[self._is_mamba3])[0]
            if not self._is_mamba3:
                return y_grad, state_grads[0] + chain(group.gather([own])[0])
            end = mamba3.StretchEnd(group, after, self._mimo_v(tensors), state_grads)
            summaries, *others = group.gather([own, *end.summary()])
            return y_grad, *end.grads(offsets, transitions, chain(summaries), summaries, *others)

    def _summary(self, tensors: Sequence[Tensor], y_grad: Tensor, state_grad: Tensor) -> list[Any]:
        """The transition and the final state, or with `y_grad` the initial state's gradient."""
        summarise = getattr(self._ops, f"{self._op}_summary")
        attrs = self._spec.without_saving(self._attrs)
        _, *state, transition = summarise(*tensors, y_grad, state_grad, *attrs)
        return [x for x in (transition, *state) if x is not None]

    def _chain(
        self,
        offsets: Tensor,
        transitions: Tensor,
        states: Tensor,
        of_mamba3: Sequence[Tensor] = (None,) * 4,
        reverse: bool = False,
    ) -> Any:
        chain = self._ops.chain_summaries
        return chain(offsets, transitions, states, *of_mamba3, reverse, self._keys_first)

    def _detached(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [None if x is None else self._group.xp.detach(x) for x in tensors]

    def _mimo_v(self, tensors: Sequence[Tensor]) -> Tensor:
        return dict(zip(self._spec.inputs, tensors, strict=True)).get("mimo_v")
