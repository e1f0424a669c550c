"""Numba's cache on disk, made safe: whatever is wrong with it costs a compilation, and no more.

Numba writes an index and then the code, and trusts both. A failed or racing write can so leave an
index that points at other code. Here the code carries its own key and a checksum.
"""

import hashlib
import pickle
from contextlib import suppress
from typing import Any


def enable_checked_cache(dispatcher: Any) -> None:
    """Give `dispatcher` a cache, if a folder allows and Numba's internals are as expected."""
    with suppress(Exception):
        from numba.core.caching import FunctionCache

        cache = FunctionCache(dispatcher.py_func)
        cache._cache_file = _CheckedFile(cache._cache_file)
        dispatcher._cache = _Forgiving(cache)


class _CheckedFile:
    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush

    def load(self, key: object) -> object:
        checksum, content = self._file.load(key)
        if hashlib.sha256(content).digest() != checksum:
            return None
        saved_key, code = pickle.loads(content)
        return code if saved_key == key else None

    def save(self, key: object, code: object) -> None:
        from numba.core.serialize import dumps

        content = dumps((key, code))
        entry = hashlib.sha256(content).digest(), content
        try:
            self._file.save(key, entry)
        except Exception:  # The index may be damaged. An empty one is whole.
            self.flush()
            self._file.save(key, entry)


class _Forgiving:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: object) -> object:
        with suppress(Exception):
            return self._cache.load_overload(*arguments)
        return None

    def save_overload(self, *arguments: object) -> None:
        with suppress(Exception):
            self._cache.save_overload(*arguments)
