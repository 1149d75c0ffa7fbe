"""The cost model: what a choice would take in registers, shared memory and time. It rewrites nothing.

Every fitted number is in `tunables.py` or `rates.py`.
"""
