"""The plans of the kernels in custom_kernels/solves/lu/."""
