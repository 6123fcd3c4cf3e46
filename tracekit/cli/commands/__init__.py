"""One command each: its flags, and the calls that answer it."""
