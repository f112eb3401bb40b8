"""Save and load any result. docs/saving.md specifies the format."""

import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxest._runtime.tracing import tracing
from jaxest.core.errors import DataError, ModelError
from jaxest.core.files import read_archive, write_whole
from jaxest.core.tables import Result
from jaxest.storage.migration import unpickle, upgrade
from jaxest.storage.records import Reader, Writer, walk
from jaxest.storage.user_code import Code
from jaxest.storage.verification import attach, settle

FORMAT = "jaxest result"
VERSION = 1
_HEADER, _RECORDS = "result.json", "records.json"


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write a result with its data to one file, which appears whole or not at all.

    Args:
        result: A fit, a posterior, a study or any other result; or a list or dict of them.
        path: The file, which is replaced if it exists. No suffix is added.

    Returns:
        None.

    Raises:
        TypeError: If `result` is not a result.
    """
    if not _is_result(result):
        raise TypeError(
            f"jx.save(result, path) takes a result, such as a fit, not a {type(result).__name__}."
        )
    if tracing():
        raise TypeError("jx.save cannot run under jit, vmap or grad. Return the result first.")
    settle(result)
    write = Writer()
    header = {"format": FORMAT, "version": VERSION, "kind": type(result).__name__}
    header |= {"result": write(result), **_view(result, write)}

    def fill(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content, indent in (_HEADER, header, 1), (_RECORDS, write.records, None):
                text = json.dumps(content, indent=indent, allow_nan=False)
                archive.writestr(name, text, zipfile.ZIP_DEFLATED)
            for k, array in enumerate(write.arrays):
                with archive.open(f"{k}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    write_whole(Path(path).expanduser(), fill)


def _is_result(value: Any) -> bool:
    if isinstance(value, (Mapping, list, tuple)):
        return all(map(_is_result, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Result)


def _view(result: Any, write: Writer) -> dict[str, Any]:
    """The summary and the table, for a reader that has no jaxest."""
    if not isinstance(result, Result):
        return {}
    try:
        summary, columns = result.summary(), result._columns()
    except ModelError, DataError:  # its code has changed, and the numbers must still be saved
        return {}
    table = {str(name): write(_typed(np.asarray(x))) for name, x in columns.items()}
    return {"summary": summary, "table": table}


def _typed(column: np.ndarray) -> np.ndarray:
    """A column of objects as numbers if it can be, or else as text."""
    column = np.array(column.tolist()) if column.dtype == object else column
    return column.astype(str) if column.dtype == object else column


def load(path: str | os.PathLike[str], model: Any = None, *, allow_pickle: bool = False) -> Any:
    """Read what `jx.save` wrote. Loading runs no code from the file.

    Args:
        path: The file.
        model: Your own model, if the result has one; or a list of it and any prior or function
            of your own. Only their code is used. Without it the result can be read, not refitted.
        allow_pickle: Whether to open a pickle too, of this release or an earlier one. A pickle
            can run any code, so allow only one that you trust.

    Returns:
        The result, of the class that it had.

    Raises:
        DataError: If the file is damaged, is not jaxest's, or has a later version.
        ModelError: If `model` is not the one that made the result.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise DataError(f"{path} is a directory. For a study's checkpoint, use jx.load_study.")
    supplied = list(walk(model))
    if model is not None and not any(callable(x) or hasattr(x, "log_prob") for x in supplied):
        raise ModelError(f"model must be the jx.Model that made the result, not {model!r}.")
    with path.open("rb") as file:
        pickled = file.read(1) == pickle.PROTO or (allow_pickle and not zipfile.is_zipfile(file))
    if pickled and not allow_pickle:
        raise DataError(
            f"{path} is a pickle, which can run any code. If you trust it, open it with "
            "jx.load(path, allow_pickle=True)."
        )
    result = (_unpickled if pickled else _read)(path, Code(supplied))
    upgrade(result, walk, pickled)
    attach(result, model, pickled)
    return result


def _read(path: Path, code: Code) -> Any:
    try:
        members = read_archive(path)
        header = json.loads(members[_HEADER])
        known, version = header["format"] == FORMAT, header["version"]
    except zipfile.BadZipFile, KeyError, TypeError, ValueError:
        known = False
    if not known:
        raise DataError(f"{path} is damaged or cut short, or was not written by jx.save.")
    if version != VERSION:
        raise DataError(
            f"{path} has format version {version}, and this release of jaxest reads version "
            f"{VERSION}. Upgrade jaxest."
        )
    try:
        result = Reader(json.loads(members[_RECORDS]), members, code)(header["result"])
    except ModelError, DataError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{path} is damaged: its records cannot be read ({error!r}).") from error
    if not _is_result(result):
        raise DataError(f"{path} is damaged: it holds no result.")
    return result


def _unpickled(path: Path, code: Code) -> Any:
    try:
        with path.open("rb") as file:
            return unpickle(file, code.classes)
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"The pickle {path} needs code that cannot be found: {error}. Define or install it, "
            "or pass your model as model=."
        ) from error
    except (pickle.UnpicklingError, EOFError, LookupError, ValueError) as error:
        raise DataError(f"{path} is damaged or cut short, or is not a pickle.") from error
