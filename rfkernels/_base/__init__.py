"""Array types, checks on arguments, and batches of sequences."""
