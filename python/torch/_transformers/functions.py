"""Reads and rebuilds the functions of `transformers`, under their decorators."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from .known_code import DIGESTS

_LIBRARIES = ("transformers", "kernels")  # whose decorators leave the maths alone
_IGNORED_FIELDS = ("annotation", "ctx", "decorator_list", "kind", "returns")


def _wrapped(function: Any) -> Any:
    """What one of the libraries' decorators was applied to, if it made this function."""
    if not isinstance(function, FunctionType):  # `kernels` puts a function into a module
        forward: Any = getattr(type(function), "forward", None)
        is_theirs = _library_of(forward) == "kernels"
        return inspect.getclosurevars(forward).nonlocals.get("func") if is_theirs else None
    if _library_of(function) not in _LIBRARIES:
        return None
    inner = getattr(function, "__wrapped__", None)
    return inner if any(_holds(cell, inner) for cell in function.__closure__ or ()) else None


def _library_of(function: object) -> str:
    """`functools.wraps` changes `__module__`, but not the globals."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


def body_of(function: Any) -> Any:
    inner = _wrapped(function)
    return function if inner is None else body_of(inner)


def with_body(function: Any, body: Callable[..., Any]) -> Any:
    """`body` under the decorators of `function`, which stays as it is."""
    inner = _wrapped(function)
    if inner is None:
        return body
    new = with_body(inner, body)
    cells = tuple(CellType(new) if _holds(cell, inner) else cell for cell in function.__closure__)
    wrapper = _copy(function, function.__globals__, cells)
    vars(wrapper).update(vars(function), __wrapped__=new)
    return wrapper


def with_globals(function: Any, replacements: dict[str, Any]) -> FunctionType:
    """A function with the same code, for which some global names mean something else."""
    scope = {**function.__globals__, **replacements}
    del scope["__name__"]  # or `torch.compile` would read the globals from that module
    return _copy(function, scope, function.__closure__)


def _copy(function: Any, scope: dict[str, Any], cells: Any) -> FunctionType:
    code = function.__code__.replace()  # `torch.compile` keeps its graphs on the code object
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    for name in ("__kwdefaults__", "__module__", "__qualname__", "__doc__"):
        setattr(copy, name, getattr(function, name))
    return copy


def unknown_code(name: str, function: Any) -> str | None:
    """Why a function, or a known one that it calls, may not be what SeqFuse reproduces."""
    body = body_of(function)
    found = digest(body.__code__) if isinstance(body, FunctionType) else ""
    if found is None:
        return f"the source of `{name}` is not available"
    if found not in DIGESTS[name]:
        return f"the code of `{name}` differs from the versions that SeqFuse reproduces"
    for callee in body.__code__.co_names:
        if callee in DIGESTS and (reason := unknown_code(callee, body.__globals__.get(callee))):
            return reason
    return None


@functools.cache
def digest(code: CodeType) -> str | None:
    """A hash of a function's syntax, without decorators, annotations, docstring and comments."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    if isinstance(tree, ast.FunctionDef) and ast.get_docstring(tree) is not None:
        del tree.body[0]
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:12]


def _words(node: object) -> Iterator[str]:
    """Unlike `ast.dump`, this gives the same in each version of Python."""
    if isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for field, value in sorted(ast.iter_fields(node)):
            if field not in _IGNORED_FIELDS and value is not None and value != []:
                yield field
                yield from _words(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            yield from _words(item)
    else:
        yield repr(node)
