"""Ready-made subclasses. They say what to compute, and hold no loop mechanics."""
