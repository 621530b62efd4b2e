"""One module for each family of ops, and for each kind of row that spans them.

It defines `TITLE`, `PACKAGES` (the peers' names on PyPI) and `rows()`, which yields `Row`s or
`Figures`. To have its Triton peers tuned, it also has `warm_up()`, which calls them briefly.
"""
