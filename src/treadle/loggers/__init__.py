"""Logged values, and the files, trackers and screens that they go to."""
