"""Metrics, loggers and progress."""
