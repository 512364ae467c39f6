"""Does each command's work, as a function whose result holds no open file."""
