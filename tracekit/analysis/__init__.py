"""What `latency`, `profile` and `outliers` compute."""
