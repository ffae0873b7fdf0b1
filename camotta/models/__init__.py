"""SFNet, the reference detector."""
