"""What stored results depend on, so that no run takes those of another for its own."""
