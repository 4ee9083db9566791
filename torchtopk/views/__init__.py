"""A Result to tables, plots and files. Computes nothing."""
