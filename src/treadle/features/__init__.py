"""Pieces of a step that only some runs have. `engine/setup.py` picks them."""
