"""Making the nodes of a tiled graph."""
