"""The kernels: one small class each."""
