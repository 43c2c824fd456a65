"""The time of a kernel's call, or of the part that the kernel marks."""

from __future__ import annotations

from time import perf_counter_ns


class Clock:
    """Adds up the spans from each start() to its stop(), for work that is finished when the call returns."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._ns = 0

    def start(self) -> None:
        self._started = perf_counter_ns()

    def stop(self) -> None:
        self._ns += perf_counter_ns() - self._started

    def total(self) -> int:
        """Nanoseconds since reset(). A device must have finished its work."""
        return self._ns


class Section:
    """Adds up the time spent inside it."""

    def __init__(self) -> None:
        self.reset(Clock())

    def reset(self, clock: Clock) -> None:
        self.clock, self.used = clock, False
        clock.reset()

    def __enter__(self) -> None:
        self.clock.start()

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.clock.stop()
            self.used = True


_SECTION = Section()


def timed() -> Section:
    """In a kernel, `with attnfuzz.timed():` marks what counts as its time, and so leaves out set-up and conversions."""
    return _SECTION
