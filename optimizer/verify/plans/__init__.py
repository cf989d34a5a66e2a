"""Checking a memory plan by executing it."""
