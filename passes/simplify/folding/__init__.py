"""Computing constant parts of a graph ahead of time."""
