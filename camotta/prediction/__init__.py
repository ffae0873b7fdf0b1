"""From trees of photos and videos to masks, overlays, a table and a page."""

from camotta.prediction.run import Predictions, predict

__all__ = ["Predictions", "predict"]
