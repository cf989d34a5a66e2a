"""Choosing the sections to tile, and the size of their tiles."""
