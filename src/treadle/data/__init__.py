"""Loading: the order of an epoch, each rank's share, the position, and batches on the device."""
