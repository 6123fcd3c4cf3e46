"""Following each connection in each capture: its handshake, its losses and why it stood still."""
