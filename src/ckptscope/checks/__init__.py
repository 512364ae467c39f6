"""The rules of `check`, with a module for each subject. `registry` lists and runs them."""
