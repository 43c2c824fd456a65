"""Run as a script, by a Python in which attnfuzz need not be installed. kernels/protocol.h describes the argument."""

import importlib.util
import os
import sys


def import_package() -> None:
    """Imports the package around this file, with none of its folders on sys.path to hide the user's modules."""
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = importlib.util.spec_from_file_location("attnfuzz", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["attnfuzz"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["attnfuzz"])


if __name__ == "__main__":
    import_package()
    from attnfuzz.worker.serving.serve import main

    main(sys.argv.pop(1))  # A kernel's file that parses the command line must not see ours.
