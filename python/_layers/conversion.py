"""seqfuse.convert() and seqfuse.revert()

A layer is converted by giving it another class, so that all which it holds stays: its parameters,
its hooks and its mode. Each framework lists a rule for each layer that SeqFuse can replace.
"""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from .._runtime.attributes import wrong_type
from .stand_in import StandIn, original_of

_Model = TypeVar("_Model")
_log = logging.getLogger("seqfuse")
_RULES = {
    "torch.nn.modules.module.Module": "..torch._rules",
    "paddle.nn.layer.layers.Layer": ".._paddle.rules",
}


def _nothing(layer: Any) -> None:
    return None


class Rule(NamedTuple):
    """`ours` derives from the class that it stands in for, and needs no attribute of its own."""

    ours: type
    bypassed: tuple[str, ...] = ()  # methods besides `forward` that only the original calls
    why_not_convert: Callable[[Any], str | None] = _nothing
    why_not_revert: Callable[[Any], str | None] = _nothing
    after_revert: Callable[[Any], None] = _nothing
    converts_children: bool = False  # whether ours calls the sublayers, so their rules apply too
    caveat: Callable[[Any], str | None] = _nothing  # a fault of the original, which ours keeps

    @property
    def theirs(self) -> type:
        return original_of(self.ours) or self.ours

    @property
    def additions(self) -> list[str]:
        """The attributes that only our class has."""
        return sorted(
            name for name in set(dir(self.ours)) - set(dir(self.theirs)) if name[:2] != "__"
        )


class Framework(NamedTuple):
    rules: Sequence[Rule]
    children: Callable[[Any], Iterable[tuple[str, Any]]]
    class_of: Callable[[Any], type] = type
    set_class: Callable[[Any, type], None] = lambda layer, cls: object.__setattr__(
        layer, "__class__", cls
    )
    forget_traces: Callable[[Any], None] = _nothing  # of a model whose layers will change
    find_rule: Callable[[Any], Rule | None] = _nothing  # for the layer of an optional library
    libraries: tuple[str, ...] = ()  # what `find_rule` takes, for messages


def convert(model: _Model) -> _Model:
    """Run a Paddle or PyTorch model's recurrent layers on SeqFuse's kernels.

    The model is changed in place, and returned. It keeps its parameter objects, checkpoint keys,
    hooks and training mode. The logger "seqfuse" names each converted layer at the level INFO, and
    at WARNING each that is left alone because SeqFuse cannot reproduce it exactly.
    """
    framework, count = _framework_of("convert", model), 0
    framework.forget_traces(model)
    caveats: dict[str, str] = {}  # each with the first layer that has it
    for name, layer, rule in _matches(framework, model, inside_matches=False):
        if isinstance(layer, rule.ours):
            continue
        cls = framework.class_of(layer)
        if reason := _own_code(layer, cls, rule) or rule.why_not_convert(layer):
            _log.warning("seqfuse.convert left %s alone: %s", name, reason)
            continue
        framework.set_class(layer, _stand_in_for(cls, rule.ours))
        _log.info("seqfuse.convert converted %s", name)
        count += 1
        if caveat := rule.caveat(layer):
            caveats.setdefault(caveat, name)
    for caveat, name in caveats.items():
        _log.warning("seqfuse.convert converted %s and the layers like it, but %s", name, caveat)
    if not count:
        names = [rule.theirs.__name__ for rule in framework.rules]
        known = ", ".join([*names, *framework.libraries])
        message = (
            f"seqfuse.convert converted nothing in this {type(model).__name__}. It takes {known}"
        )
        warnings.warn(f"{message}, unless they are SeqFuse's already", stacklevel=2)
    return model


def revert(model: _Model) -> _Model:
    """Give a model the framework's own layers again, with their present weights.

    The model is changed in place, and returned. It logs as `convert` does.
    """
    framework = _framework_of("revert", model)
    framework.forget_traces(model)
    for name, layer, rule in list(_matches(framework, model, inside_matches=True)):
        if not isinstance(layer, rule.ours):
            continue
        original = original_of(framework.class_of(layer))
        reason = rule.why_not_revert(layer) or _patched(layer, rule)
        if reason or not original:
            reason = reason or "the framework has no such layer"
            _log.warning("seqfuse.revert left %s alone: %s", name, reason)
            continue
        framework.set_class(layer, original)
        for attribute in rule.additions:
            vars(layer).pop(attribute, None)
        rule.after_revert(layer)
        _log.info("seqfuse.revert reverted %s", name)
    return model


def _framework_of(function: str, model: object) -> Framework:
    """Found by name, so that no other framework is imported."""
    for cls in type(model).__mro__:
        if module := _RULES.get(f"{cls.__module__}.{cls.__name__}"):
            framework: Framework = importlib.import_module(module, __package__).FRAMEWORK
            return framework
    raise wrong_type(function, "model", "a paddle.nn.Layer or a torch.nn.Module", model)


def _matches(
    framework: Framework, model: Any, inside_matches: bool
) -> Iterator[tuple[str, Any, Rule]]:
    """Each layer that has a rule, once, with its name for the log."""
    seen, waiting = set(), [("", model)]
    while waiting:
        path, layer = waiting.pop()
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        rule = next((rule for rule in framework.rules if isinstance(layer, rule.theirs)), None)
        if rule := rule or framework.find_rule(layer):
            yield f"{path or 'the model'} ({type(layer).__name__})", layer, rule
        if inside_matches or not rule or rule.converts_children:
            children = list(framework.children(layer))[::-1]
            waiting += [(f"{path}.{name}".lstrip("."), child) for name, child in children]


def _own_code(layer: Any, cls: type, rule: Rule) -> str | None:
    for method in ("forward", *rule.bypassed):
        if getattr(cls, method, None) is not getattr(rule.theirs, method, None):
            return f"its class has its own `{method}`"
    for name in rule.additions:
        if hasattr(layer, name):
            return f"it has its own `{name}`, which means something else in SeqFuse's layer"
    if not issubclass(StandIn, type(cls)) and cls is not rule.theirs:
        return f"its class has the metaclass {type(cls).__name__}"
    return _patched(layer, rule)


def _patched(layer: Any, rule: Rule) -> str | None:
    """A method on the layer itself stays bound to the old class's code."""
    for method in ("forward", *rule.bypassed):
        if method in vars(layer):
            return f"its `{method}` has been replaced on the layer itself"
    return None


_subclasses: dict[int, type] = {}  # by the id of the original, which each keeps alive


def _stand_in_for(cls: type, ours: type) -> type:
    """For a program's own subclass of the framework's layer, a class that derives from both."""
    if cls is original_of(ours):
        return ours
    if id(cls) not in _subclasses:
        original: Any = cls

        def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
            """`pickle` cannot find the new class by its name."""
            _, _, *state = original.__reduce_ex__(layer, max(protocol, 2))
            return _blank_layer, (cls, ours), *state

        members = {"__module__": cls.__module__, "_stands_in_for": cls, "__reduce_ex__": reduce}
        _subclasses[id(cls)] = StandIn(cls.__name__, (cls, ours), members)
    return _subclasses[id(cls)]


def _blank_layer(cls: type, ours: type) -> Any:
    """Pickles record this function's name."""
    return object.__new__(_stand_in_for(cls, ours))
