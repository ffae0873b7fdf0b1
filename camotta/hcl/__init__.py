"""Hierarchical consistency learning: the paper's three parts, and our additions to them."""
