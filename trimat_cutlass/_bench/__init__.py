"""The benchmark: the project's kernels beside their peers and rooflines."""
