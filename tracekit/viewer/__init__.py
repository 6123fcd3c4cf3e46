"""Opening a trace in the Perfetto UI."""
