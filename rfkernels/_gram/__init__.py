"""Gram matrices of any `Batch`, in memory, in a file or on a cluster. No kernel is known here."""
