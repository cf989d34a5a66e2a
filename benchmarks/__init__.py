"""Measurements of opt, alone and beside other optimizers."""
