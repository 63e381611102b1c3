"""A model's weights by themselves: loading, averaging, choosing and exporting them."""
