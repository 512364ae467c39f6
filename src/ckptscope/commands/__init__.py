"""Each command's work, as a function that returns a detached result."""
