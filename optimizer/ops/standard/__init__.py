"""The standard ops."""
