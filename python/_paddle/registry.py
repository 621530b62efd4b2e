"""Registers the ops with Paddle when it is imported.

Every eager call of any custom op copies the descriptions of all that are registered for eager use,
which for SeqFuse's would take most of its time. So where Paddle allows it, the ops are registered
only for static programs, and each gets an eager alias at its first eager call. No program records
an alias.
"""

from __future__ import annotations

import ctypes
import functools
import threading

from paddle.base import core
from paddle.base.framework import OpProtoHolder
from paddle.utils.cpp_extension import extension_utils

from .._adapters.frameworks import paddle_adapter

# Paddle 3's `paddle::inference::RegisterAllCustomOperator(bool use_pir)`.
_REGISTER_STATICALLY = "_ZN6paddle9inference25RegisterAllCustomOperatorEb"

_PATH = str(paddle_adapter().path())
_adapter = ctypes.PyDLL(_PATH)
# These take an op's place in `_core.all_ops()`; hosts/paddle/direct.h explains the rest.
_Factory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
direct_function = _Factory(("seqfuse_direct_function", _adapter))
checking_function = _Factory(("seqfuse_checking_function", _adapter))
_register_statically = getattr(_adapter, _REGISTER_STATICALLY, None)
_lock, _aliases = threading.Lock(), set[str]()

if _register_statically:
    for _use_pir in (False, True):
        _register_statically(ctypes.c_bool(_use_pir))
    OpProtoHolder.instance().update_op_proto([])
else:
    extension_utils.load_op_meta_info_and_register_op(_PATH)


@functools.cache
def eager_name(op: str) -> str:
    if not _register_statically:
        return op
    alias = f"{op}__eager"
    with _lock:
        if alias not in _aliases:
            _adapter.seqfuse_declare_alias(op.encode(), alias.encode())
            core.load_op_meta_info_and_register_op(_PATH)
            _aliases.add(alias)
    return alias
