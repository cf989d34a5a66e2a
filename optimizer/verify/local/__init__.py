"""Checking a change where it was made, and not at the outputs."""
