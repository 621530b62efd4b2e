"""Compiles and caches the adapters, which each work with one build of their framework."""
