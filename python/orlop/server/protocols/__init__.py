"""One adapter for each way of asking for a reply."""
