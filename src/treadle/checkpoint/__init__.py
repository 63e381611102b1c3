"""The run's folder: what a checkpoint holds, saving one, and resuming from one."""
