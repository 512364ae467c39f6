"""The ways in which a weight finds its partner: by name, by convention, by tie or by fusion."""
