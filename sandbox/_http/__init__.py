"""Requests: the model's, a tool's own, and the faults that hit them."""
