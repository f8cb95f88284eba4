"""Jobs that the engine knows nothing of. They need no torch, so they start quickly."""

import atexit
import os
import time
from pathlib import Path

from tagloom.engine.errors import TagloomError


def spell(context, word):
    for done, letter in enumerate(word, 1):
        print("{ as a library might")
        context.answer({"letter": letter})
        context.count("Spelling", done, len(word))


def fail(context, how):
    context.answer("so far")
    if how == "refusal":
        raise TagloomError("too dark", "Turn on the light.")
    if how == "missing":
        import absent_package  # noqa: F401
    if how == "death":
        os._exit(3)
    raise ZeroDivisionError("a fault")


def environment(context):
    context.answer(dict(os.environ))


def hold(context, cards, release):
    context.claim_gpus(cards)
    context.answer(os.getpid())
    while not Path(release).exists():
        time.sleep(0.05)


def linger(context, release, mark):
    """As torch does, it takes a while to exit."""
    atexit.register(Path(mark).touch)
    atexit.register(time.sleep, 1)
    hold(context, 2, release)


def look(context, mark):
    context.claim_gpus()
    context.answer(Path(mark).exists())
