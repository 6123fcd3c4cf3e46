"""A report on one self-contained page."""
