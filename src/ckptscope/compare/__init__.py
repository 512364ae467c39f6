"""Pairs two models' weights, measures each pair, and names the causes of what differs."""
