"""The Paddle host's runtime."""

from .._frameworks import require

require("paddle")
