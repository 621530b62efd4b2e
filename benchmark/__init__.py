"""Times SeqFuse against its peers on a GPU. docs/benchmarks.md has the method and the results."""
