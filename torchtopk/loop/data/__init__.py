"""Reads the user's data: one file for each kind of Source."""
