"""PyTorch's side of one call: tensors in and out, fallbacks, and the nodes of its graph."""
