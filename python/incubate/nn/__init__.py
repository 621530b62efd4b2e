"""Importing this registers the ops with Paddle, and compiles the adapter if it is not cached."""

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
