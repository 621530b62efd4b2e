"""The plain definition of each op, in float64 NumPy. op_test.py describes their form."""
