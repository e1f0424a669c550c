"""A whole transformer: its exact recursion, and a sampled network."""
