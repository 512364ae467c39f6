"""The rules of `check --like`, which compare a release with the model that it came from."""
