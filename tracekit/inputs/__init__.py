"""From what the user named to captures, their machines and their side files."""
