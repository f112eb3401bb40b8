"""The report of an audit."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxest.core.errors import listing
from jaxest.core.layout import Layout
from jaxest.core.tables import Page, Result


class Finding(NamedTuple):
    """One check. `passed` is None if it could not be made; `suspects` are names of methods."""

    check: str
    passed: bool | None
    detail: str
    suspects: tuple[str, ...] = ()


def owners(layout: Layout, coordinates: Any) -> str:
    """The parameters that the marked free coordinates belong to."""
    return listing([list(layout.slots)[k] for k in np.unique(layout.owners[1][coordinates])])


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(Result):
    """The result of `jx.audit`. It is true if some check was made and none failed.

    Attributes:
        findings: For each check, its name, whether it passed, the details and the suspects.
    """

    title: str
    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        """Whether some check was made, and none failed."""
        return {finding.passed for finding in self.findings} - {None} == {True}

    @property
    def suspects(self) -> tuple[str, ...]:
        """The methods that may be wrong, the likeliest first."""
        return tuple(dict.fromkeys(name for found in self.findings for name in found.suspects))

    @property
    def message(self) -> str:
        """The verdict in words."""
        failed = [finding for finding in self.findings if finding.passed is False]
        if not failed:
            return "No check failed." if self.passed else "No check could be made."
        faults = dict.fromkeys(" or ".join(finding.suspects) for finding in failed)
        verdict = " ".join(f"There is a fault in {fault}." for fault in faults)
        return " ".join([verdict, *(finding.detail for finding in failed)])

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.summary()

    def _columns(self) -> dict[str, list]:
        words = {True: "passed", False: "FAILED", None: "not made"}
        return {
            "check": [finding.check for finding in self.findings],
            "result": [words[finding.passed] for finding in self.findings],
            "suspects": [" or ".join(finding.suspects) for finding in self.findings],
            "detail": [finding.detail for finding in self.findings],
        }

    def _page(self) -> Page:
        table = {name: self._columns()[name] for name in ("check", "result", "suspects")}
        remarks = dict.fromkeys(f.detail for f in self.findings if f.passed is not False)
        return Page(f"Audit of {self.title}", table, [*filter(None, remarks), self.message])
