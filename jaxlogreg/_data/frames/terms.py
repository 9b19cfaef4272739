"""How a column of a frame enters a model."""

from collections.abc import Collection
from typing import NamedTuple

Level = tuple[str, str]
"""The name of a column, and one of its levels."""


class Term(NamedTuple):
    """One column of a frame.

    Attributes:
        levels: None for a numeric column. Each level but the reference gets an indicator.
        is_shrunk: Whether a penalty shrinks every level toward 0, which is then an unseen one's.
    """

    name: str
    levels: tuple[str, ...] | None = None
    reference: str | None = None
    is_shrunk: bool = False

    @property
    def baseline(self) -> str | None:
        """The reference, or where every level has an indicator, the first."""
        return self.levels[0] if self.levels and self.reference is None else self.reference

    @property
    def indicators(self) -> list[str]:
        return [level for level in self.levels or () if level != self.reference]

    @property
    def names(self) -> list[str]:
        return (
            [self.name] if self.levels is None else [f"{self.name}[{v}]" for v in self.indicators]
        )

    def without(self, unwanted: Collection[Level]) -> "Term":
        """Return the term with fewer levels. The first that is left becomes the reference."""
        levels = tuple(v for v in self.levels or () if (self.name, v) not in unwanted)
        return Term(self.name, levels, levels[0]) if levels else self
