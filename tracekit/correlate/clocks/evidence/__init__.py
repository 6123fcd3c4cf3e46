"""The kinds of evidence. Each is a function that adds links to a `SyncState`: see `order.py`."""
