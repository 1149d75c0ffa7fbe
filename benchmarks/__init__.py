"""Measurements: `run.py` for the kernels on a GPU, `simulator_speed.py` for the simulator."""
