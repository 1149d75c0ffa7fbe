"""Times kernels on the GPU, searches for their best settings, and keeps those in a file."""
