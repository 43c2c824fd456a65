"""Declare what a Python attention kernel accepts. Importing this package loads no array library."""

from attnfuzz.declaration import Refused, kernel
from attnfuzz.timing import timed

__all__ = ["Refused", "kernel", "timed"]
