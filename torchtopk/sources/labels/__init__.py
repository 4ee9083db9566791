"""Finds each image's label, and matches the labels to a model's outputs."""
