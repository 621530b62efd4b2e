"""SeqFuse for Keras 3. The functions are here, and in `seqfuse.keras.functional`."""

from .._runtime.frameworks import require

require("keras")

from . import functional  # noqa: E402, F401
from .functional import *  # noqa: E402, F403
