"""TAG and PCC on the photo itself. They need its map, and nothing else of the detector."""
