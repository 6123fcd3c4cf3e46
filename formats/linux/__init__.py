"""What Linux's tracepoints mean, whichever tool recorded them. Start at `tracepoints.py`."""
