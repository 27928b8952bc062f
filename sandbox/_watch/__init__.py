"""Seeing what a real call does, so that the user need not declare it."""
