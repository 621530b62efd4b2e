"""Importing this registers the ops with Paddle, and compiles the adapter if it is not cached."""

from ..._paddle import recompute as _recompute
from . import functional
from .layer.cells import GRUCell, LSTMCell
from .layer.mixers import (
    GatedDeltaNet,
    KimiDeltaAttention,
    Mamba2,
    Mamba3,
    RWKV7ChannelMix,
    RWKV7TimeMix,
)
from .layer.rnn import GRU, LSTM, LSTM_fullc

_recompute.flatten_states()

__all__ = [
    "GRU",
    "LSTM",
    "GRUCell",
    "GatedDeltaNet",
    "KimiDeltaAttention",
    "LSTMCell",
    "LSTM_fullc",
    "Mamba2",
    "Mamba3",
    "RWKV7ChannelMix",
    "RWKV7TimeMix",
    "functional",
]
