"""Compiling, caching and launching CUDA kernels. Nothing here knows about matrices."""
