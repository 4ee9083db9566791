"""Builds a model, and loads its weights with all that is known of its inputs and outputs."""
