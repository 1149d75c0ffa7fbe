"""The parts of `sweep.py`: what is compiled, how it is timed, and how far the sweep has come."""
