"""Images as Datasets, wherever they are kept."""
