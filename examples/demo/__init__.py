"""Runs each op through Paddle, and compares it with the same maths in plain Paddle ops."""
