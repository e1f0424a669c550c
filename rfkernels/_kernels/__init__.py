"""The kernels. Other layers reach them through the functions of `base`."""
