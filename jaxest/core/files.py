"""Files that appear whole or not at all, and archives that are read whole or not at all."""

import contextlib
import io
import os
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

_NAME_LENGTH = 40  # how much of a file's name its hidden one repeats, so that neither is too long


def write_whole(path: Path, fill: Callable[[IO[bytes]], Any], replace: bool = True) -> None:
    """Write under a hidden name, then rename. Unless `replace`, may raise `FileExistsError`."""
    partial = path.with_name(f".{path.name[:_NAME_LENGTH]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else _link)(partial, path)
        _sync(path.parent)
    except FileNotFoundError as error:
        error.filename = str(path.parent)  # the caller has never heard of the hidden name
        raise
    finally:
        partial.unlink(missing_ok=True)


def _link(partial: Path, path: Path) -> None:
    """Of several processes that link to one name, exactly one succeeds."""
    try:
        os.link(partial, path)
    except OSError:
        if path.exists():
            raise FileExistsError(path) from None
        partial.replace(path)  # a file system without hard links


def _sync(directory: Path) -> None:
    """Make a rename outlast a power cut, on the systems that can."""
    with contextlib.suppress(OSError):
        handle = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def read_archive(path: Path) -> dict[str, Any]:
    """Each member of a zip file: an array for `.npy`, or else bytes. `BadZipFile` if damaged.

    `numpy.load` believes an array's header, and skips the checksum if that understates the size.
    """
    content = io.BytesIO(path.read_bytes())
    as_array = lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    try:
        with zipfile.ZipFile(content) as archive:
            return {
                name.removesuffix(".npy"): (as_array if name.endswith(".npy") else bytes)(
                    archive.read(name)
                )
                for name in archive.namelist()
            }
    except MemoryError:
        raise
    except Exception as error:  # a wrong byte can pass for any codec, offset or encryption
        raise zipfile.BadZipFile(str(error)) from error
