"""Kernels that are computed as one matrix over the tokens of each pair of sequences."""
