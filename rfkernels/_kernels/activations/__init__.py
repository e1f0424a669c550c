"""Each activation, with the public kernel that is made of it."""
