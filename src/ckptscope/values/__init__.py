"""A tensor's data, in chunks and on threads. Only `store` and `scalars` load without NumPy."""
