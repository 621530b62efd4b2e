"""Registers the ops with Paddle when it is imported.

Every eager call of any custom op copies the descriptions of all that are registered for eager use,
which for SeqFuse's would take most of its time. So where Paddle allows it, the ops are registered
only for static programs, and get eager aliases when they are called. No program records an alias.

Absent inputs and attributes cost time as well. A model calls an op in few ways, so the first ways
get tailored aliases, which have neither.
"""

from __future__ import annotations

import ctypes
import inspect
import threading
from collections.abc import Sequence

from paddle.base import core
from paddle.base.framework import OpProtoHolder
from paddle.utils.cpp_extension import extension_utils

from .._adapters.frameworks import paddle_adapter

# Paddle 3's `paddle::inference::RegisterAllCustomOperator(bool use_pir)`.
_REGISTER_STATICALLY = "_ZN6paddle9inference25RegisterAllCustomOperatorEb"

_PATH = str(paddle_adapter().path())
_adapter = ctypes.PyDLL(_PATH)
eager_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("seqfuse_eager_function", _adapter)
)
_register_statically = getattr(_adapter, _REGISTER_STATICALLY, None)
_lock = threading.Lock()
_general: set[str] = set()
_tailored: dict[str, int] = {}  # their number, by op
_MOST_TAILORED = 2  # as in hosts/paddle/adapter.cc; every alias slows every call

if _register_statically:
    for _use_pir in (False, True):
        _register_statically(ctypes.c_bool(_use_pir))
    _update = OpProtoHolder.instance().update_op_proto
    _update(*[[]] * len(inspect.signature(_update).parameters))  # Paddle 3.2 added a list of names
else:
    extension_utils.load_op_meta_info_and_register_op(_PATH)


def general_alias(op: str) -> str:
    """The name for any eager call."""
    if not _register_statically:
        return op
    alias = f"{op}__eager"
    with _lock:
        if op not in _general:
            _adapter.seqfuse_declare_alias(op.encode(), alias.encode())
            core.load_op_meta_info_and_register_op(_PATH)
            _general.add(op)
    return alias


def tailored_alias(op: str, omitted: int, settings: Sequence[str]) -> str | None:
    """A new name for calls with these valid settings, or None. `omitted` has a bit per input."""
    with _lock:
        which = _tailored.get(op, 0)
        if not _register_statically or which == _MOST_TAILORED:
            return None
        _tailored[op], alias = which + 1, f"{op}__eager{which}"
        texts = (ctypes.c_char_p * (len(settings) + 1))(*[text.encode() for text in settings])
        _adapter.seqfuse_declare_tailored(
            op.encode(), alias.encode(), which, ctypes.c_uint64(omitted), texts
        )
        core.load_op_meta_info_and_register_op(_PATH)
    return alias
