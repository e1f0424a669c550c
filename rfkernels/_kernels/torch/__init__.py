"""The kernels as PyTorch modules. Nothing else imports PyTorch, or this package."""
