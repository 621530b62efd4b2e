"""Runs each op through Paddle, and compares it with the same maths in plain Paddle ops."""

import os
import warnings

# Paddle's notes would break up the table. It reads the variable when it is imported.
os.environ.setdefault("GLOG_minloglevel", "2")
warnings.filterwarnings("ignore", category=UserWarning, module="paddle")
