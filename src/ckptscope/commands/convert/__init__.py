"""`convert`: plans each output tensor, then streams them to files."""
