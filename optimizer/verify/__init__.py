"""Establishing that two models compute the same."""
