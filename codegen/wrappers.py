"""Finds the public Python functions: the hand-written wrappers, and the ops that need none."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from pathlib import Path

from .spec import Op


@dataclass(frozen=True)
class Function:
    name: str
    module: str  # within the `functional` package
    parameters: str  # without annotations
    doc: str


def wrapper_files() -> list[Path]:
    folder = Path(__file__).resolve().parent.parent / "python" / "_wrappers"
    return sorted(path for path in folder.glob("*.py") if not path.name.startswith("_"))


def binding_parameters(op: Op, positional: bool = False) -> list[str]:
    """The annotated parameters of an op's generated binding.

    A required attribute after a default needs a keyword. With `positional` the defaults go instead.
    """
    parameters, after_default = [], False
    for position, tensor in enumerate(op.inputs):
        if all(later.optional for later in op.inputs[position:]):
            parameters.append(f"{tensor.name}: Tensor | None = None")
            after_default = True
        else:
            parameters.append(f"{tensor.name}: Tensor" + " | None" * tensor.optional)
    for attr in op.attrs:
        if attr.default is None and after_default and "*" not in parameters:
            parameters.append("*")
        after_default |= attr.default is not None
        default = "" if attr.default is None else f" = {attr.default!r}"
        parameters.append(f"{attr.name}: {attr.type.python}{default}")
    if positional and "*" in parameters:
        return [each.partition(" = ")[0] for each in parameters if each != "*"]
    return parameters


def public_functions(ops: list[Op]) -> list[Function]:
    """A wrapper with an op's name takes the binding's place, and the op's docstring."""
    docs = {op.name: op.doc for op in ops}
    sources = [
        ("_ops", f"def {op.name}({', '.join(binding_parameters(op))}): ...")
        for op in ops
        if not op.variant_of and not op.internal
    ]
    sources += [(path.stem, path.read_text(encoding="utf-8")) for path in wrapper_files()]
    functions = {}
    for module, source in sources:
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                doc = docs.get(node.name) or ast.get_docstring(node) or ""
                functions[node.name] = Function(node.name, module, _parameters(node.args), doc)
    return [functions[name] for name in sorted(functions)]


def _parameters(arguments: ast.arguments) -> str:
    for argument in (*arguments.args, *arguments.kwonlyargs):
        argument.annotation = None
    return ast.unparse(arguments)
