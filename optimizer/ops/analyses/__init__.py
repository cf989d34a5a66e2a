"""Questions about a value that take more than its own node to answer."""
