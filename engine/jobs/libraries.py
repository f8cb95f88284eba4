"""Importing diffusers in a process of Tagloom's own."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_UNUSED_BY_DIFFUSERS = ("peft", "bitsandbytes")


@contextmanager
def importing_models() -> Iterator[None]:
    """For the first imports of torch and the model libraries."""
    gc.disable()  # it would sweep the libraries' millions of objects again and again, and find nothing
    try:
        _import_diffusers()
        yield
        gc.freeze()
    finally:
        gc.enable()


def _import_diffusers() -> None:
    """It would load these wherever a host has them, which takes seconds and fails where their versions do not fit.

    It looks for them only once, so an optimizer can still import bitsandbytes afterwards.
    """
    hidden = [name for name in _UNUSED_BY_DIFFUSERS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import_module("diffusers")
    finally:
        for name in hidden:
            del sys.modules[name]
