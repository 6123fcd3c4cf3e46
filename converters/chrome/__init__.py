"""The JSON trace format of chrome://tracing."""
