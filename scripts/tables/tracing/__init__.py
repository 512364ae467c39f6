"""Follows a model's constructor with a config whose values are unknown.

Arithmetic on a setting gives a formula in place of a number. Both sides of a branch are followed,
and the body of a loop once. What comes out is each tensor, with its shape as a formula and the
condition under which it exists, for every config at once.
"""
