"""Reads files on other machines: by HTTP, on the Hugging Face hub, and in object stores."""
