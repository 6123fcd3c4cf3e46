"""Following each packet across the pcaps and tracepoints that saw it."""
