"""The process's surroundings: devices, random generators and signals."""
