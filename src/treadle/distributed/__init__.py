"""Ranks and their agreements. Nothing else in Treadle imports torch.distributed."""
