"""Allocates contiguous ranges of KV cache slots."""

import bisect

PADDING_SLOT = 0  # Never allocated. The padding rows of a captured decode step write their keys here.


class SlotAllocator:
    """First fit, so that the slots in use stay low and the cache tensors small."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free_ranges = [(1, 1 + capacity)]

    @property
    def free_count(self) -> int:
        return sum(stop - start for start, stop in self._free_ranges)

    @property
    def high_water_mark(self) -> int:
        """One past the highest allocated slot."""
        end = 1 + self.capacity
        return self._free_ranges[-1][0] if self._free_ranges and self._free_ranges[-1][1] == end else end

    def allocate(self, count: int) -> int | None:
        """The first of `count` contiguous slots, or None if no free range is that long."""
        for index, (start, stop) in enumerate(self._free_ranges):
            if stop - start >= count:
                self._free_ranges[index : index + 1] = [(start + count, stop)] if stop - start > count else []
                return start
        return None

    def free(self, start: int, count: int) -> None:
        if not count:
            return
        ranges, stop = self._free_ranges, start + count
        first = last = bisect.bisect(ranges, (start, stop))
        if first and ranges[first - 1][1] == start:
            first -= 1
            start = ranges[first][0]
        if last < len(ranges) and ranges[last][0] == stop:
            stop = ranges[last][1]
            last += 1
        ranges[first:last] = [(start, stop)]

    def extend(self, count: int) -> None:
        self.free(1 + self.capacity, count)
        self.capacity += count
