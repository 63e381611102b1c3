"""Optimisers, their schedulers, and schedules."""
