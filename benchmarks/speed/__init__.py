"""Speed beside NumPy, SciPy, JAX and KeOps."""
