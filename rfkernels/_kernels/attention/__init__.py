"""One layer of attention, exact or sampled, for any activation."""
