"""The time of a kernel's call, or of the part that the kernel marks."""

from __future__ import annotations

from time import perf_counter_ns


class Clock:
    """Times work that is finished when the call returns."""

    def start(self) -> None:
        self._started = perf_counter_ns()

    def stop(self) -> int:
        """Nanoseconds since start()."""
        return perf_counter_ns() - self._started


class Section:
    """Adds up the time spent inside it."""

    def __init__(self) -> None:
        self.clock = Clock()
        self.ns: int | None = None  # None until it has been entered.

    def __enter__(self) -> None:
        self.clock.start()

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.ns = self.clock.stop() + (self.ns or 0)


_SECTION = Section()


def timed() -> Section:
    """In a kernel, `with attnfuzz.timed():` marks what counts as its time, and so leaves out set-up and conversions."""
    return _SECTION
