"""What is kept of an adaptation, and how its model is known again."""
