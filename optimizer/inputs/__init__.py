"""Inputs for a model: generating valid ones, and reading the user's."""
