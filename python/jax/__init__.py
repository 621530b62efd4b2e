"""SeqFuse for JAX. The functions are here, and in `seqfuse.jax.functional`."""

from .._runtime.frameworks import require

require("jax")

from . import functional  # noqa: E402, F401
from .functional import *  # noqa: E402, F403
