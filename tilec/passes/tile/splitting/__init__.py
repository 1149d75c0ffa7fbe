"""The parts of `split-reductions`."""
