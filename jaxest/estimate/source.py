"""The data that a fit was made from."""

import dataclasses
import functools
from typing import Any

from jaxest.core.data.groups import Division, Split
from jaxest.core.data.intake import Intake
from jaxest.core.data.snapshot import snapshot


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The data as the caller gave them, for columns that the likelihood does not read."""

    data: Any
    member: int | None = None  # for a fit picked from a batch, whose data these are
    division: Division | None = None  # for a batch that was made from a long table

    def of(self, index: int, labelled: bool) -> Source:
        """That of one member of a batch. One with a label has a table of its own."""
        return Source(self.data[index]) if labelled else Source(self.data, index)


@dataclasses.dataclass(frozen=True, eq=False)
class GroupedSource:
    """A long table, which is divided into a list of datasets only when they are asked for."""

    split: Split
    member: None = None
    division: Division | None = None

    @functools.cached_property
    def data(self) -> list[Any]:
        return self.split.parts()

    def of(self, index: int, labelled: bool) -> Source:
        return Source(self.split.part(index))


def source_of(intake: Intake) -> Source | GroupedSource:
    """A private copy of the caller's data."""
    data = snapshot(intake.data, intake.copies)
    return (GroupedSource if isinstance(data, Split) else Source)(data, None, intake.division)
