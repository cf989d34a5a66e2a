"""Recognizing attention, in whatever layout it is spelt out."""
