"""Running the user's code on one batch."""
