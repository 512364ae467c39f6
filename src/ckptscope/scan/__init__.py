"""Scans tensors' values. A kernel is a pure function that measures one piece; results merge."""
