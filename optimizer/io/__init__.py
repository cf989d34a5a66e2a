"""Reading and writing model files without holding their weights in memory."""
