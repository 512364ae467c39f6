"""`check`: a verdict on each checkpoint, and on the folders that hold them."""
