"""The command line: flags, then a command, then a view."""
