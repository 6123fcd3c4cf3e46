"""Reading `construct` layouts a column at a time."""
