"""The experiments of Fu, Guo, Bai and Mei (2023). Run ``python -m benchmarks.paper --help``."""
