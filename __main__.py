"""Entry of the command line and the worker. It works from any checkout, installed or not, under any folder name."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def register() -> None:
    """Make this checkout the package `tagloom`."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "tagloom"]:
        del sys.modules[name]
    spec = spec_from_file_location("tagloom", ROOT / "__init__.py", submodule_search_locations=[str(ROOT)])
    assert spec and spec.loader
    sys.modules["tagloom"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tagloom"])


if __name__ == "__main__":
    # With the checkout on the path, its `nodes`, `ui` and `tests` would shadow other packages'.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    register()
    sys.exit(import_module("tagloom.cli").main())
