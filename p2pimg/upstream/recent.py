"""A bounded table."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Makes a value for each key on first use, and forgets the least recently used beyond `limit`."""

    def __init__(self, make: Callable[[], V], limit: int) -> None:
        self._make = make
        self._limit = limit
        self._values: OrderedDict[K, V] = OrderedDict()

    def __getitem__(self, key: K) -> V:
        if key in self._values:
            self._values.move_to_end(key)
        else:
            self._values[key] = self._make()
            if len(self._values) > self._limit:
                self._values.popitem(last=False)
        return self._values[key]
