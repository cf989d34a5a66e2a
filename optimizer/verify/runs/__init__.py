"""Running the original and another model on the same inputs: whole, or a few nodes at a time."""
