"""Pipelines, models and transformers to model files, and back."""
