"""The interactive browser, on Textual."""
