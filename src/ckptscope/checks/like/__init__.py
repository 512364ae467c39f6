"""The rules of `check --like`, which hold a release against the model that it came from."""
