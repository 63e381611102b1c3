"""The parts of the check of a split, which only a run that splits its steps imports."""
