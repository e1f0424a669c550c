"""How hard a target is for a kernel: complexity, RKHS norms, spectra and learning curves."""
