"""Finding which journeys are a request and its reply."""
