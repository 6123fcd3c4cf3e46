"""Tables as a stack of layers: decoded rows, derived tables, then a selection."""
