"""Shares a pass between processes, and merges what they found."""
