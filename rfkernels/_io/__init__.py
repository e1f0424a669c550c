"""Atomic writes, and readers of arrays that check a file before they allocate."""
