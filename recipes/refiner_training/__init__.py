"""The stages of `train_refiner.py`."""
