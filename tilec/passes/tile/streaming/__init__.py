"""The parts of `stream-long-axes`."""
