"""Files on other machines: HTTP, the Hugging Face hub, and object stores."""
