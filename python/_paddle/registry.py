"""Registers the ops with Paddle when it is imported.

Every eager call of any custom op copies the descriptions of all that are registered for eager use,
which for SeqFuse's would take most of its time. So where Paddle allows it, the ops are registered
only for static programs, and get eager aliases when they are called. No program records an alias.
"""

from __future__ import annotations

import ctypes
import inspect
import threading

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
_aliased: set[str] = set()

if _register_statically:
    for _use_pir in (False, True):
        _register_statically(ctypes.c_bool(_use_pir))
    _update = OpProtoHolder.instance().update_op_proto
    _update(*[[]] * len(inspect.signature(_update).parameters))  # Paddle 3.2 added a list of names
else:
    extension_utils.load_op_meta_info_and_register_op(_PATH)


def eager_name(op: str) -> str:
    """The name under which an op is called eagerly."""
    if not _register_statically:
        return op
    alias = f"{op}__eager"
    with _lock:
        if op not in _aliased:
            _adapter.seqfuse_declare_alias(op.encode(), alias.encode())
            core.load_op_meta_info_and_register_op(_PATH)
            _aliased.add(op)
    return alias
