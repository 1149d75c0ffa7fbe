"""Kernels, libraries and options, and the compile cache's front. `tilec` exports the public names."""
