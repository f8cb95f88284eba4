"""The command line's progress bars."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tqdm import tqdm

from .engine.jobs.events import Watcher
from .engine.runs.worker import Worker


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    shape = "{desc} {percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt}, {remaining} left"
    with tqdm(leave=False, delay=1, miniters=0, disable=None) as bar:

        def watch(phase: str, done: int, total: int) -> None:
            bar.desc = phase
            bar.total = total
            bar.bar_format = shape if total else "{desc}…"
            bar.update(done - bar.n)

        yield watch


@contextmanager
def counting_bar(title: str) -> Iterator[Callable[[int, int], object]]:
    with progress_bar() as watch:
        yield partial(watch, title)


def show_progress(worker: Worker) -> None:
    noted = len(worker.poll().notes)
    interval = 0.1 if sys.stderr.isatty() else 5  # a log file keeps every redraw
    with tqdm(bar_format="{percentage:3.0f}%|{bar:20}| {desc}", leave=False, mininterval=interval, miniters=0) as bar:
        for progress in worker.follow():
            for note in progress.notes[noted:]:
                bar.write(note, file=sys.stderr)
            noted = len(progress.notes)
            bar.total = progress.total
            bar.desc = progress.describe()
            bar.update(progress.done - bar.n)
