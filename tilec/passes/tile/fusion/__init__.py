"""The parts of `fuse-stages`."""
