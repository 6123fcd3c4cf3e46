"""What spans say about requests: their trees, each endpoint, and the critical path."""
