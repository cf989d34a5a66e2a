"""Which nodes can be tiled together, and which rows each computes in each step."""
