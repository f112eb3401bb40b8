"""Finished chunks of a study on disk. docs/checkpoints.md specifies the format."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxest.core.errors import DataError
from jaxest.core.files import read_archive, write_whole
from jaxest.studies.measures import Outcome
from jaxest.studies.truth import AS_IN_0_1

FORMAT = "jaxest study"
VERSION = 2
_MANIFEST = "study.json"


class CheckpointError(DataError):
    """A checkpoint cannot be used for this study. It is left as it was."""


class Chunk(NamedTuple):
    """The outcomes, by estimator, of the replicates from `first` up to `stop` of one condition."""

    condition: int
    first: int
    stop: int
    outcomes: dict[str, Outcome]


class Checkpoint:
    """A directory with a manifest, and a file for each chunk. No file changes once written."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self._read_manifest()

    @property
    def rule_for_starts(self) -> str:
        return self.manifest["design"].get("starts", AS_IN_0_1)

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {reason} Nothing there was changed.")

    def _read_manifest(self) -> dict[str, Any]:
        """The manifest; empty where a checkpoint can be begun."""
        if self.path.is_file():
            raise self.refusal("is a file, and a checkpoint is a directory.")
        # Look for other files first: another process may write the manifest in between.
        occupied = any(not file.name.startswith(".") for file in self.path.glob("*"))
        if not (self.path / _MANIFEST).exists():
            if occupied:
                raise self.refusal(f"holds files but no {_MANIFEST}. Choose a new directory.")
            return {}
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
        except ValueError:
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self.refusal(f"has a {_MANIFEST} that is damaged, or is not jaxest's.")
        if manifest.get("version") not in range(1, VERSION + 1):
            raise self.refusal(
                f"has format version {manifest.get('version')}, and this release of jaxest reads "
                f"up to version {VERSION}. Upgrade jaxest."
            )
        if not {"id", "design", "code", "probe", "notes"} <= manifest.keys():
            raise self.refusal(f"has a {_MANIFEST} that is incomplete.")
        return manifest

    def begin(self, identity: dict[str, Any]) -> bool:
        """Write a new manifest. If another process has just done so, read that and say False."""
        self.path.mkdir(parents=True, exist_ok=True)
        # Two runs of one study share an id, even where both manage to write a manifest.
        token = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        self.manifest = {"format": FORMAT, "version": VERSION, "id": token, **identity}
        text = json.dumps(self.manifest, indent=1, allow_nan=False).encode()
        try:
            self._write(_MANIFEST, lambda file: file.write(text))
        except FileExistsError:
            self.manifest = self._read_manifest()
            return False
        return True

    def save(self, chunk: Chunk) -> None:
        arrays: dict[str, Any] = {
            "id": np.array(self.manifest["id"]),
            "place": np.array(chunk[:3], np.int64),
        }
        for k, outcome in enumerate(chunk.outcomes.values()):
            fields = outcome._replace(names=np.array(outcome.names, str))._asdict()  # type: ignore[arg-type]
            arrays |= {f"{k}.{field}": array for field, array in fields.items()}
        name = "chunk-{}-{}-{}.npz".format(*chunk[:3])
        self._write(name, lambda file: np.savez(file, **arrays))

    def _write(self, name: str, fill: Callable[[IO[bytes]], Any]) -> None:
        try:
            write_whole(self.path / name, fill, replace=name != _MANIFEST)
        except OSError as error:
            error.add_note(f"The chunks already in {self.path} are intact; the same call resumes.")
            raise

    def chunks(self) -> Iterator[Chunk]:
        """The chunks that are whole and belong here. The others count as never run."""
        for file in sorted(self.path.glob("chunk-*.npz")):
            try:
                arrays = read_archive(file)
                chunk, owner = self._chunk(arrays), arrays["id"]
            except zipfile.BadZipFile, KeyError, ValueError:
                continue
            if owner == self.manifest["id"]:
                yield chunk

    def _chunk(self, arrays: dict[str, np.ndarray]) -> Chunk:
        outcomes = {}
        for k, estimator in enumerate(self.manifest["design"]["estimators"]):
            names, *rest = (arrays[f"{k}.{field}"] for field in Outcome._fields)
            outcomes[estimator["name"]] = Outcome(tuple(names.tolist()), *rest)
        condition, first, stop = arrays["place"].tolist()
        return Chunk(condition, first, stop, outcomes)
