"""How our other processes start: `python boot.py MODULE [arguments]` calls that module's `main`.

The package is loaded by path and under a private name, which leaves `launcher` free for a module
of the user's. That is why every import inside the package is relative.
"""

import importlib
import importlib.util
import os
import sys
import types

PRIVATE_NAME = "_mylaunch"
FOLDER = os.path.dirname(os.path.abspath(__file__))


def command(module: str, *arguments: str) -> list[str]:
    """The command line that runs `main()` of one of our modules, such as "worker"."""
    return [sys.executable, os.path.abspath(__file__), module, *arguments]


def load(module: str) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(PRIVATE_NAME, os.path.join(FOLDER, "__init__.py"))
    assert spec and spec.loader
    sys.modules[PRIVATE_NAME] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return importlib.import_module(f"{PRIVATE_NAME}.{module}")


def _run() -> int:
    if not sys.flags.safe_path:
        del sys.path[0]
    return load(sys.argv.pop(1)).main()


if __name__ == "__main__":
    sys.exit(_run())
