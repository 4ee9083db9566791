"""Runs a model over its data, and scores what comes out. Start with validate.py."""
