"""The public functions that need Python logic, written once for all frameworks.

The generator puts each public module of this package into each framework's `functional` package.
There `._ops` has that framework's bindings, and type checkers see its tensors.
"""
