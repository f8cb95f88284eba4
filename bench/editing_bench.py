"""Searching and renaming tags, against the budgets that they are meant to keep."""

import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from synthetic import write_dataset

from tagloom.engine.dataset.editing.bulk import TagEdit, plan_edit
from tagloom.ui.host import Host
from tagloom.ui.library import Library


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    count = 300 if options.tiny else 20_000
    data = write_dataset(scratch / "data", count, "txt")
    for number, path in enumerate(sorted(data.glob("*.txt"))):
        more = ", everywhere, tenth" if number % 10 == 0 else ", everywhere"
        path.write_text(path.read_text("utf-8").strip() + more, "utf-8")
    library = Library(Host(str(scratch)))
    values = {"data": str(data)}
    shelf = library.shelf(values)
    yield f"Indexing the tags of {count} images, once after a Load", "ms", 1000 * _seconds(lambda: shelf.index), 1000
    for query in ("tenth", "*e*, not tenth", "file: 12"):
        times = [_seconds(lambda query=query: library.shown_rows(values | {"find": query})) for _ in range(5)]
        yield f"Searching for '{query}', against its budget", "ms", 1000 * statistics.median(times), 100
    for tag in ("tenth", "everywhere"):
        rename = f"{tag} -> renamed"
        edit = TagEdit.pick({"rename_tags": rename})
        seconds = _seconds(lambda edit=edit: plan_edit(shelf.dataset, range(count), edit).apply())
        yield f"Renaming '{tag}' in the tab, against its budget", "s", seconds, 3
        _command("undo", data)
        seconds = _seconds(lambda rename=rename: _command("edit", data, "--rename_tags", rename))
        yield f"Renaming '{tag}' on the command line, against its budget", "s", seconds, 3
        yield "Undoing that, against its budget", "s", _seconds(lambda: _command("undo", data)), 3


def _command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "tagloom", *map(str, arguments)], check=True, capture_output=True)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
