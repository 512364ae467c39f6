"""`diff`: the command, its result, and the name map that it can write."""
