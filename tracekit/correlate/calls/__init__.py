"""Which request a service was handling when it called another service."""
