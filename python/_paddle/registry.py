"""Registers the ops with Paddle when it is imported.

Every eager call of any custom op copies the descriptions of all that are registered for eager use,
which for SeqFuse's would take most of its time. So where Paddle allows it, the ops are registered
only for static programs, and each gets an eager alias at its first eager call. No program records
an alias.

An absent input costs time as well, so an op's first aliases have only the inputs of their calls.
"""

from __future__ import annotations

import ctypes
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
_lock = threading.Lock()
_aliases: dict[str, set[int]] = {}  # by op, what each of them omits
_MOST_TAILORED = 2  # for one op, since every alias slows every call

if _register_statically:
    for _use_pir in (False, True):
        _register_statically(ctypes.c_bool(_use_pir))
    OpProtoHolder.instance().update_op_proto([])
else:
    extension_utils.load_op_meta_info_and_register_op(_PATH)


def eager_alias(op: str, absent: int) -> tuple[str, int]:
    """The name to call, and the inputs that it omits. Both numbers have a bit for each input."""
    if not _register_statically:
        return op, 0
    with _lock:
        made = _aliases.setdefault(op, set())
        omitted = absent if absent in made or len(made) < _MOST_TAILORED else 0
        alias = f"{op}__eager{omitted}"
        if omitted not in made:
            _adapter.seqfuse_declare_alias(op.encode(), alias.encode(), ctypes.c_uint64(omitted))
            core.load_op_meta_info_and_register_op(_PATH)
            made.add(omitted)
    return alias, omitted
