"""Lays results out for people and programs. Nothing here computes one."""
