"""A trainer's modules: their device, their precision, their copies, and calling them."""
