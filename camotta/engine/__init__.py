"""How a step runs. Nothing here knows what a method learns, or from what."""
