"""The loop and its step. Read `loop.py`, and then `step.py`."""
