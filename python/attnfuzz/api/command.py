"""Runs the native program with --json."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from attnfuzz import program

# Set in all that the program starts, so that a kernel's file cannot start it again as it is imported.
INSIDE = "ATTNFUZZ_INSIDE"


def flags(settings: Mapping[str, Any]) -> list[str]:
    """Keywords as the flags of the same names: max_rms=2, strict=True, allow=["split"], param={"splits": [1, 4]}."""
    words = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is False and name == "backward":
            words.append("--no-backward")
        elif isinstance(value, Mapping):
            words += [f"{flag}={key}={','.join(_texts(choices))}" for key, choices in value.items()]
        elif value is not None and value is not False:
            words += [f"{flag}={text}" for text in _texts(value) if text]
    return words


def texts_of(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """What those flags come to, for settings that are switches, values or lists."""
    given = {
        name.replace("_", "-"): value for name, value in settings.items() if value is not None and value is not False
    }
    texts = {name: ["true"] if value is True else [*filter(None, _texts(value))] for name, value in given.items()}
    return {name: values for name, values in texts.items() if values}


def _texts(value: object) -> list[str]:
    several = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    return [str(item) for item in value] if several else [str(value)]  # type: ignore[attr-defined]


def run(command: str, *arguments: str | os.PathLike[str]) -> Any:
    """The JSON of a command that passed or found something. Raises ValueError for bad input, or else RuntimeError."""
    environment = {**os.environ, INSIDE: "1"}
    if all(word == f"--python={sys.executable}" for word in arguments if str(word).startswith("--python=")):
        # A worker then finds the modules that this process does.
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path if isinstance(path, str))
    with subprocess.Popen(
        [program.find(), command, "--json", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            output, errors = process.communicate()
        except BaseException:  # Such as KeyboardInterrupt. Asked this way, a run saves what it has.
            process.terminate()
            process.communicate()
            raise
    if process.returncode in (0, 1):
        return json.loads(output)
    message = errors[max(("\n" + errors).find("\nattnfuzz: "), 0) :].strip()
    if process.returncode == 2:
        summary = json.loads(output).get("text", "") if output else ""
        raise ValueError(f"{message}\n{summary}".strip())
    raise RuntimeError(message or f"attnfuzz ended with status {process.returncode}")
