"""The way in for other compilers: kernels as tile-dialect IR."""
