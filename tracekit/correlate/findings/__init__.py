"""Name the mechanisms that delayed traffic, with their evidence and what to try."""
