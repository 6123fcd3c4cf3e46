"""Finding the offset and drift at which events on one clock avoid gaps on another."""
