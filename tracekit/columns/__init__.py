"""The lowest layer: work on NumPy and Arrow columns, within the memory budget."""
