"""Unique names."""


class Names:
    """The names in use anywhere in a model."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._last_suffix: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        """Take `hint`, with a number after it if it is in use."""
        name = hint
        while name in self.taken:
            suffix = self._last_suffix[hint] = self._last_suffix.get(hint, 0) + 1
            name = f"{hint}_{suffix}"
        self.taken.add(name)
        return name
