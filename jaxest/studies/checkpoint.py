"""Finished chunks of a study on disk. docs/checkpoints.md specifies the format."""

import contextlib
import json
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxest.core.errors import DataError
from jaxest.studies.measures import Outcome

FORMAT = "jaxest study"
VERSION = 1
_MANIFEST = "study.json"
_UNFINISHED = ".partial"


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

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {reason} Nothing there was changed.")

    def _read_manifest(self) -> dict[str, Any]:
        """The manifest; empty where a checkpoint can be begun."""
        if self.path.is_file():
            raise self.refusal("is a file, and a checkpoint is a directory.")
        if not (self.path / _MANIFEST).exists():
            if any(not file.name.startswith(".") for file in self.path.glob("*")):
                raise self.refusal(f"holds files but no {_MANIFEST}. Choose a new directory.")
            return {}
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
        except ValueError:
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self.refusal(f"has a {_MANIFEST} that is damaged, or is not jaxest's.")
        if manifest.get("version") != VERSION:
            raise self.refusal(
                f"has format version {manifest.get('version')}, and this release of jaxest reads "
                f"version {VERSION}. Upgrade jaxest."
            )
        if not {"id", "design", "code", "probe", "notes"} <= manifest.keys():
            raise self.refusal(f"has a {_MANIFEST} that is incomplete.")
        return manifest

    def begin(self, identity: dict[str, Any]) -> None:
        """Write the manifest of a new checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.manifest = {"format": FORMAT, "version": VERSION, "id": uuid.uuid4().hex, **identity}
        text = json.dumps(self.manifest, indent=1, allow_nan=False)
        self._write(_MANIFEST, lambda file: file.write(text.encode()))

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
        """The file appears whole or not at all."""
        partial = self.path / f".{name}.{uuid.uuid4().hex}{_UNFINISHED}"
        try:
            with partial.open("xb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
            _sync(self.path)
        except OSError as error:
            error.add_note(f"The chunks already in {self.path} are intact; the same call resumes.")
            raise
        finally:
            partial.unlink(missing_ok=True)

    def chunks(self) -> Iterator[Chunk]:
        """The chunks that are whole and belong here. The others count as never run."""
        for file in sorted(self.path.glob("chunk-*.npz")):
            try:
                with file.open("rb") as stream, np.load(stream, allow_pickle=False) as stored:
                    arrays = dict(stored)  # reading an array checks its CRC
                chunk = self._chunk(arrays)
            except (zipfile.BadZipFile, EOFError, KeyError, ValueError, NotImplementedError):
                continue
            if arrays["id"] == self.manifest["id"]:
                yield chunk

    def _chunk(self, arrays: dict[str, np.ndarray]) -> Chunk:
        outcomes = {}
        for k, estimator in enumerate(self.manifest["design"]["estimators"]):
            names, *rest = (arrays[f"{k}.{field}"] for field in Outcome._fields)
            outcomes[estimator["name"]] = Outcome(tuple(names.tolist()), *rest)
        condition, first, stop = arrays["place"].tolist()
        return Chunk(condition, first, stop, outcomes)


def _sync(directory: Path) -> None:
    """Make a rename outlast a power cut, on the systems that can."""
    with contextlib.suppress(OSError):
        handle = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
