"""Calls the model, and puts back what that changes."""
