"""The Paddle host's runtime."""

from .._runtime.frameworks import require

require("paddle")
