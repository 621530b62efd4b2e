"""The logic of the layers, written once for Paddle and PyTorch."""
