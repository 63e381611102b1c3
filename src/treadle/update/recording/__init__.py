"""`cuda_graph: true`: forward and backward are recorded once, and replayed without Python."""
