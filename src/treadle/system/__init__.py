"""The process's surroundings: devices, random generators, signals and torch itself."""
