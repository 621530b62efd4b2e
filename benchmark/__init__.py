"""Times SeqFuse against its peers on a GPU. docs/benchmark-method.md has the method."""
