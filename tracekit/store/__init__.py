"""Tables in memory and on disk, and SQL over them."""
