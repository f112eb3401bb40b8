"""A function that a result needs again after a pickle, through which a trace cannot pass."""

import pickle
from typing import Any

from jaxest._runtime.fingerprint import Fingerprint
from jaxest._runtime.traced import Traced
from jaxest.core.errors import DataError
from jaxest.core.hooks import unchanged


class Request:
    """What the caller asked for, and the fingerprint that it had."""

    _fingerprint: Fingerprint | None = None

    def __init__(self, asked: Any) -> None:
        self._asked = [asked]

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self._asked)
        except pickle.PicklingError, AttributeError, TypeError:
            return {"_asked": []}
        return self.__dict__

    def get(self) -> Any:
        if not self._asked:
            raise DataError(
                "This result was saved or pickled without its function. It keeps "
                "what was computed before; for more, compute it again from its .fit."
            )
        return self._asked[0]

    def confirm(self, function: Traced | None) -> None:
        """Note the first trace of the request, and refuse a later one that differs."""
        if function is not None:
            now = function.fingerprint()
            self._fingerprint = unchanged(self._fingerprint or now, lambda: now, "the function")
