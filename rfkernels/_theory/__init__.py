"""Complexities, RKHS norms, spectra and learning curves."""
