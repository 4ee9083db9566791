"""Reads the user's data. source.py chooses how."""
