"""Where images are kept: a folder, an archive, or a table."""
