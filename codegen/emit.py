"""Renders the generated files, as their text by relative path."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import jinja2

from .paddle_registrations import registrations
from .spec import Attr, Input, Op, Output, array_of
from .wrappers import Function, binding_parameters, public_functions, wrapper_files

NOTICE = "Generated from yaml/ by codegen/. Do not edit."
PACKAGES = {
    "paddle": "incubate/nn/functional",
    **{host: f"{host}/functional" for host in ("torch", "jax", "keras")},
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["repr"] = repr
_TEMPLATES.filters["names"] = lambda items: tuple(item.name for item in items)


def _render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.j2").render(notice=NOTICE, **values)


def _cpp_default(attr: Attr) -> str:
    values = attr.default if isinstance(attr.default, tuple) else (attr.default,)
    return f"{attr.type.cpp}{{{', '.join(json.dumps(v) for v in values if v is not None)}}}"


def _fields(tensors: Sequence[Input | Output]) -> list[tuple[str, int, bool]]:
    """Each C++ field's name, the index of its first tensor, and whether it is an array."""
    firsts: dict[str, int] = {}
    for index, tensor in enumerate(tensors):
        firsts.setdefault(array_of(tensor.name) or tensor.name, index)
    return [(name, index, name != tensors[index].name) for name, index in firsts.items()]


def _op_table(ops: dict[str, Op]) -> dict[str, str]:
    """The declarations that InferMeta and the kernels implement, and the table that calls them."""
    declared = [op for op in ops.values() if op.order < 2 and not op.variant_of]
    served = {op.variant_of for op in ops.values()}
    summarised = {name for name in served if f"{name}_summary" in ops}
    shared = {"served": served, "summarised": summarised, "fields": _fields}
    return {
        "generated/ops.h": _render("ops.h", ops=declared, **shared),
        "generated/ops.cc": _render(
            "ops.cc", ops=ops.values(), declared=declared, cpp_default=_cpp_default, **shared
        ),
    }


def _torch_schema(op: Op) -> str:
    marks = {index: f"(a{index}!)" for index in op.overwritten.values()}
    arguments = [
        f"Tensor{marks.get(index, '?' * tensor.optional)} {tensor.name}"
        for index, tensor in enumerate(op.inputs)
    ]
    arguments += [f"{'SymInt' if a.dynamic else a.type.schema} {a.name}" for a in op.attrs]
    fresh = [output for output in op.outputs if output.overwrites < 0]
    returns = ["Tensor?" if output.optional or op.order else "Tensor" for output in fresh]
    return f"({', '.join(arguments)}) -> ({', '.join(returns)})"


def _return_type(op: Op) -> str:
    types = ["Tensor | None" if output.optional else "Tensor" for output in op.results]
    return types[0] if len(types) == 1 else f"tuple[{', '.join(types)}]"


def _python_packages(
    ops: dict[str, Op], forward: list[Op], functions: list[Function]
) -> dict[str, str]:
    """Each host's `functional` package. It has the host's bindings, and the wrappers over them."""
    files = {"python/_runtime/specs.py": _render("specs.py", ops=ops.values())}
    for host, package in PACKAGES.items():
        files[f"python/{package}/__init__.py"] = _render("functional.py", functions=functions)
        files[f"python/{package}/_ops.py"] = _render(
            f"{host}_ops.py" if host in ("paddle", "torch") else "bindings.py",
            ops=ops,
            forward_ops=forward,
            wrapped=[function.name for function in functions if function.module != "_ops"],
            parameters=binding_parameters,
            return_type=_return_type,
            schema=_torch_schema,
            registrations=registrations,
        )
        for path in wrapper_files():
            notice = f"# Generated from python/_wrappers/{path.name}. Do not edit.\n"
            files[f"python/{package}/{path.name}"] = notice + path.read_text(encoding="utf-8")
    return files


def _markdown(function: Function) -> str:
    """A function's signature, and its docstring with the sections as lists."""
    call = f"F.{function.name}({function.parameters})"
    signature = textwrap.fill(call, 92, subsequent_indent="    ", break_on_hyphens=False)
    text = re.sub(r"^(Args|Returns|Raises):$", r"**\1**\n", function.doc, flags=re.MULTILINE)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)
    return f"```python\n{signature}\n```\n\n{text}"


def all_files(ops: dict[str, Op]) -> dict[str, str]:
    forward = [op for op in ops.values() if op.order == 0]
    functions = public_functions(forward)
    custom_ops = [each for op in forward for each in registrations(op, ops)]
    adapter = _render("registrations.inc", registrations=custom_ops)
    return {
        **_op_table(ops),
        "python/_paddle/adapter/generated/registrations.inc": adapter,
        **_python_packages(ops, forward, functions),
        "docs/api.md": _render("api.md", functions=functions, markdown=_markdown),
    }
