"""One entry of a YAML file: its fields, read with errors that name the file, op and field."""

from __future__ import annotations

import ast
import difflib
import keyword
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from .spec import ATTR_TYPES, Attr, Default, array_of, element_name

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_ARGUMENT = re.compile(r"(\S+)\s+(\w+)(?:\s*=\s*(.+))?", re.DOTALL)
_TOP_LEVEL_COMMA = re.compile(r",(?![^{]*})(?=(?:[^\"]*\"[^\"]*\")*[^\"]*$)")
_ARRAY = re.compile(r"Tensor\[([1-9]\d*)\]")
_SCALARS = {"bool": (bool,), "int64_t": (int,), "double": (int, float), "str": (str,)}


class YamlError(Exception):
    """A mistake in an op's declaration."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position]:
                problem = f"the field '{key.value}' is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _hint(word: str, choices: Collection[str]) -> str:
    if not choices:
        return "the op has nothing of the kind that this field names"
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean '{close[0]}'?" if close else f"expected one of: {', '.join(choices)}"


def _elements(kind: str, name: str) -> list[str]:
    """An array such as `Tensor[8]` stands for that many tensors."""
    array = _ARRAY.fullmatch(kind)
    return [element_name(name, index) for index in range(int(array[1]))] if array else [name]


class Entry:
    """`fields` lists the allowed fields, nested ones as `kernel.func`; the first names the op."""

    def __init__(self, file: Path, position: int, data: object, fields: tuple[str, ...]) -> None:
        self.file = file
        self.name = f"entry {position + 1}"
        if not isinstance(data, dict):
            raise self.error(fields[0], f"an entry must be a mapping, but is {data!r}")
        self._data: dict[str, Any] = {}
        for key, value in data.items():
            if isinstance(value, dict) and key not in fields:
                self._data.update({f"{key}.{inner}": item for inner, item in value.items()})
            else:
                self._data[str(key)] = value
        self.name = self._checked_name(fields[0], self.text(fields[0]))
        for field in self._data:
            if field not in fields:
                raise self.error(field, f"there is no such field; {_hint(field, fields)}")

    def __contains__(self, field: str) -> bool:
        return field in self._data

    def error(self, field: str, problem: str) -> YamlError:
        return YamlError(f"{self.file}: {self.name}: {field}: {problem}")

    def text(self, field: str) -> str:
        value = self._data.get(field)
        if value is None:
            raise self.error(field, "this field is required")
        if not isinstance(value, str) or not value.strip():
            raise self.error(field, f"must be text, but is {value!r}")
        return value.strip()

    def flag(self, field: str) -> bool:
        value = self._data.get(field, False)
        if not isinstance(value, bool):
            raise self.error(field, f"must be true or false, but is {value!r}")
        return value

    def identifier(self, field: str) -> str:
        if not self.text(field).isidentifier():
            raise self.error(field, f"'{self.text(field)}' is not a C++ name")
        return self.text(field)

    def names(self, field: str, choices: Collection[str]) -> tuple[str, ...]:
        """A comma-separated list, empty if the field is left out."""
        return self.split(field, self._data.get(field) or "", choices)

    def mapping(
        self, field: str, keys: Collection[str], values: Collection[str]
    ) -> dict[str, tuple[str, ...]]:
        data = self.raw(field)
        self.split(field, ",".join(map(str, data)), keys)
        return {key: self.split(field, value, values) for key, value in data.items()}

    def raw(self, field: str) -> dict[Any, Any]:
        """A mapping whose contents the caller checks."""
        data = self._data.get(field) or {}
        if not isinstance(data, dict):
            raise self.error(field, f"must be a mapping, but is {data!r}")
        return data

    def arguments(self) -> tuple[list[str], list[Attr]]:
        """The names of the tensors in `args`, and the attributes."""
        text = self.text("args")
        if not (text.startswith("(") and text.endswith(")")):
            raise self.error("args", "must be in parentheses")
        tensors: list[str] = []
        attrs: list[Attr] = []
        for item in _TOP_LEVEL_COMMA.split(text[1:-1]):
            match = _ARGUMENT.fullmatch(item.strip())
            if not match:
                raise self.error("args", f"'{item.strip()}' is not 'type name [= default]'")
            kind, name, default = match.groups()
            self._checked_name("args", name, [*tensors, *(attr.name for attr in attrs)])
            self.split("args", _ARRAY.sub("Tensor", kind), ["Tensor", *ATTR_TYPES])
            if kind in ATTR_TYPES:
                value = None if default is None else self._default(kind, name, default)
                attrs.append(Attr(name, ATTR_TYPES[kind], value))
            elif attrs or default:
                raise self.error("args", f"tensor {name} must precede attributes, with no default")
            else:
                tensors += _elements(kind, name)
        return tensors, attrs

    def outputs(self, taken: Collection[str]) -> list[str]:
        names: list[str] = []
        for item in self.text("output").split(","):
            match = re.fullmatch(r"(Tensor(?:\[[1-9]\d*\])?)\s*\((\w+)\)", item.strip())
            if not match:
                raise self.error("output", f"'{item.strip()}' is not 'Tensor(name)'")
            names += _elements(match[1], self._checked_name("output", match[2], [*taken, *names]))
        return names

    def pairs(
        self, field: str, firsts: Collection[str], seconds: Collection[str]
    ) -> dict[str, str]:
        """A list of `(first -> second)`, by second."""
        found = {}
        for item in self.text(field).split(","):
            match = re.fullmatch(r"\((\w+)\s*->\s*(\w+)\)", item.strip())
            if not match:
                raise self.error(field, f"'{item.strip()}' is not '(input -> output)'")
            found[self.split(field, match[2], seconds)[0]] = self.split(field, match[1], firsts)[0]
        return found

    def _checked_name(self, field: str, name: str, taken: Collection[str] = ()) -> str:
        # An argument may start with a capital, as a model's `A_log` does, and so may its gradient.
        spelling = name[:1].lower() + name[1:] if field in ("args", "output") else name
        if not _NAME.fullmatch(spelling) or keyword.iskeyword(name):
            raise self.error(field, f"'{name}' must be a lower_case name and no Python keyword")
        if field in ("args", "output") and array_of(name):
            raise self.error(field, f"'{name}' must not end in a number, as an array's tensors do")
        if name in taken or name in map(array_of, taken):
            raise self.error(field, f"the name '{name}' is used twice")
        return name

    def split(self, field: str, text: object, choices: Collection[str]) -> tuple[str, ...]:
        if isinstance(text, list):
            text = ",".join(map(str, text))
        names = tuple(
            name
            for given in filter(None, map(str.strip, str(text).split(",")))
            for name in [each for each in choices if array_of(each) == given] or [given]
        )
        for name in names:
            if name not in choices:
                raise self.error(field, f"'{name}' is unknown here; {_hint(name, choices)}")
        return names

    def _default(self, kind: str, name: str, text: str) -> Default:
        wrong = self.error("args", f"{name}'s default must be of type {kind}, but is {text}")
        is_list = kind.endswith("[]")
        if is_list != (text.startswith("{") and text.endswith("}")):
            raise wrong
        literal = {"true": "True", "false": "False"}.get(text, text[1:-1] if is_list else text)
        try:
            values = ast.literal_eval(f"[{literal}]")
        except (SyntaxError, ValueError):
            raise wrong from None
        allowed = _SCALARS[kind.removesuffix("[]")]
        if any(type(value) not in allowed for value in values):
            raise wrong
        converted = tuple(allowed[-1](value) for value in values)
        return converted if is_list else converted[0]


def read_entries(file: Path, fields: tuple[str, ...]) -> dict[str, Entry]:
    try:
        data = yaml.load(file.read_text(encoding="utf-8-sig"), _Loader) or []
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise YamlError(f"{file}: {error}") from None
    if not isinstance(data, list):
        raise YamlError(f"{file}: must be a list of entries that start with '- {fields[0]} :'")
    entries: dict[str, Entry] = {}
    for position, item in enumerate(data):
        entry = Entry(file, position, item, fields)
        if entry.name in entries:
            raise entry.error(fields[0], "this op is declared twice")
        entries[entry.name] = entry
    return entries
