"""Validation, prediction, and following the metrics that they give."""
