"""The scikit-learn estimators, the choice of a kernel, and model files."""
