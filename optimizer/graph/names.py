"""Unique names."""

from collections.abc import Collection


class Names:
    """The names in use anywhere in a model."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._contested: set[str] = set()
        """Names that stand in more than one graph."""
        self._last_suffix: dict[str, int] = {}

    def register(self, names: Collection[str]) -> None:
        """Take the names that one graph uses."""
        self._contested.update(name for name in names if name in self.taken)
        self.taken.update(names)

    def carry_out(self, name: str) -> str:
        """The name for something that moves out of its subgraph: its own, unless another graph has that too."""
        if name in self._contested:
            return self.fresh(name)
        self._contested.add(name)
        self.taken.add(name)
        return name

    def fresh(self, hint: str) -> str:
        """Take `hint`, with a number after it if it is in use."""
        name = hint
        while name in self.taken:
            suffix = self._last_suffix[hint] = self._last_suffix.get(hint, 0) + 1
            name = f"{hint}_{suffix}"
        self.taken.add(name)
        return name
