"""Pixels: reading, generating, spoiling and toning pictures."""
