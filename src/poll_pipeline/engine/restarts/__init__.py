"""A hang that ends in a timeout, restarts in place, and crash loops."""
