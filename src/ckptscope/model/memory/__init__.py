"""How much memory a language model needs: its weights, and the cache of its context."""
