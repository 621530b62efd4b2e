"""SeqFuse's layers for PyTorch."""

from .rnn import GRU, LSTM, LSTM_fullc

__all__ = ["GRU", "LSTM", "LSTM_fullc"]
