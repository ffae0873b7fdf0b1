"""What keeps a call from touching the model and the process of its caller."""
