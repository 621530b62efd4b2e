"""Programs that show SeqFuse in use."""

import zlib  # noqa: F401  (loaded after Paddle 2.6, it crashes)
