"""Passes over values: tasks that can be pickled, pure kernels, and results that merge."""
