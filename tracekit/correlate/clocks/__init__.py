"""Placing every clock on one timeline."""
