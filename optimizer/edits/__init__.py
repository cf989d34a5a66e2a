"""Changes that the user asks for, made before any pass runs."""
