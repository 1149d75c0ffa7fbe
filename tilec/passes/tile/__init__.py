"""Passes on the tile dialect, up to the point where a stage's blocks and extents are fixed."""
