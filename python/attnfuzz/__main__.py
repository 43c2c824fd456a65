"""The attnfuzz command that pip installs, and python -m attnfuzz. It becomes the native program."""

import os
import signal
import sys

from attnfuzz import program


def main() -> int:
    if not os.environ.get("ATTNFUZZ_PYTHON"):
        os.environ["ATTNFUZZ_PYTHON"] = sys.executable
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        path = program.find()
        os.execv(path, [str(path), *sys.argv[1:]])
    except OSError as error:
        print(f"attnfuzz: cannot start: {error}", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
