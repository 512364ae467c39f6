"""Keeps secrets and local folders out of what is made to be sent on: HTML, Markdown, notebooks."""
