"""Command-line arguments to the library."""
