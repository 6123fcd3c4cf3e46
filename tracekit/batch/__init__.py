"""Work on many traces at once: converting an archive of captures, and querying its stores."""
