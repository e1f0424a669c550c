"""Numba's options, and the vectors, functions and products that the loops are made of."""
