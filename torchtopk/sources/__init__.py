"""Files to models and datasets. Scores nothing."""
