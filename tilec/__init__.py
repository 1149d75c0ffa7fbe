"""tilec: a compiler from NumPy-like tile programs to PTX."""
