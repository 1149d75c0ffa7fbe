"""Runs PTX text on the CPU, and reports the races, missing waits and deadlocks that hardware hides."""

from tilec.simulator.memory import Memory
from tilec.simulator.module import Module
from tilec.simulator.tensor_map import encode_tensor_map

__all__ = ["Memory", "Module", "encode_tensor_map"]
