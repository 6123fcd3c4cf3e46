"""DuckDB queries over a trace's tables."""
