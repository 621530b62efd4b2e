"""SeqFuse's layers for PyTorch."""

from .cells import GRUCell, LSTMCell
from .mixers import GatedDeltaNet, KimiDeltaAttention, Mamba2, Mamba3, RWKV7ChannelMix, RWKV7TimeMix
from .rnn import GRU, LSTM, LSTM_fullc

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
]
