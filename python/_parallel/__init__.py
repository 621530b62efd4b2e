"""Context parallelism, written once for all frameworks: each rank has a stretch of every row."""
