"""A1111 and Forge load this file. They do not import the checkout as a package, so it is registered here."""

import runpy
from importlib import import_module
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "__main__.py"))["register"]()
import_module("tagloom.ui.webui").add_tab()
