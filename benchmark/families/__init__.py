"""One module for each family of ops.

It defines `TITLE`, `PACKAGES` (the peers' names on PyPI) and `rows()`, which yields `Row`s.
With Triton peers it also has `rehearse()`, which calls them on short sequences.
"""
