"""How target functions are stored and evaluated. `rfkernels.targets` is the public module."""
