"""Layers of finite width, and their distance from the exact kernels."""
