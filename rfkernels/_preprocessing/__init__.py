"""Transformers that make tokens, or change them."""
