"""A small cache. `functools.lru_cache` cannot take a key apart from the job."""

from collections import OrderedDict
from collections.abc import Callable, Hashable


class Recent[T]:
    """The values used most recently."""

    def __init__(self) -> None:
        self.values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T], capacity: int) -> T:
        if key not in self.values:
            # Room is made first, as the new value may need the old one's memory.
            while len(self.values) >= max(capacity, 1):
                self.values.popitem(last=False)
            self.values[key] = make()
        self.values.move_to_end(key)
        return self.values[key]
