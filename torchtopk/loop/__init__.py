"""A model and its batches to scoring."""
