"""`edit`: changes metadata and settings, and leaves every tensor's bytes as they are."""
