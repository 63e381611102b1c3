"""Ways to look at a run, such as the `treadle` command, `dry_run` and `replay`."""
