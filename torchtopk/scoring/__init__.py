"""Tensors to a Result. Knows no model and no file."""
