"""Each feature through each interface, with a warm cache, against the same through Python.

The nodes run in the ComfyUI that COMFYUI_DIR names, and the tab in Chromium, as in the tests.
"""

import random
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import skimage.data
from PIL import Image
from synthetic import tag_lists

import tagloom
from tagloom.engine.jobs.events import EventReader

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import comfy_host
import kit
import tab_driver

Features = dict[str, Callable[[], object]]
_NUMBERS = count(1)  # each call gets another seed and name, so that no host answers from its memory


class _Begun(Exception):
    pass


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    comfy, port = comfy_host.Comfy(scratch / "comfy"), kit.free_port()
    model, server = (
        comfy.checkpoint("sd15"),
        subprocess.Popen([*kit.TAGLOOM, "ui", "--port", str(port), "--runs", scratch / "runs"]),
    )
    try:
        kit.wait_for(lambda: kit.listening(port))
        for images in (20, 200 if options.tiny else 20_000):
            data = write_photographs(scratch / f"data-{images}", images)
            tagloom.check(data)
            python = {name: seconds_of(feature) for name, feature in _python(data, model).items()}
            with kit.browser_page(f"http://127.0.0.1:{port}") as page:
                interfaces = {"command line": _command_line(data, model), "nodes": _nodes(comfy, data)}
                for interface, features in (
                    interfaces | {"tab": _tab(tab_driver.Tab(page), data, model, images)}
                ).items():
                    for name, feature in features.items():
                        yield (
                            f"{name}, {images} images: {interface}, against Python",
                            "s",
                            seconds_of(feature),
                            python[name],
                        )
    finally:
        server.kill()
        comfy.kill()


def seconds_of(feature: Callable[[], object]) -> float:
    """A feature may return the moment at which it was done, if it then had to tidy up."""
    start, end = time.perf_counter(), feature()
    return (end if isinstance(end, float) else time.perf_counter()) - start


def write_photographs(folder: Path, images: int) -> Path:
    chance, photographs = (
        random.Random(1),
        [Image.fromarray(getattr(skimage.data, n)()) for n in ("coffee", "rocket", "chelsea")],
    )
    for number, tags in enumerate(tag_lists(images)):
        (path := folder / f"part {number // 1000}" / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        left, top = chance.randrange(150), chance.randrange(40)
        chance.choice(photographs).crop((left, top, left + chance.randrange(260, 300), top + 260)).save(path)
        path.with_suffix(".txt").write_text(", ".join(["a photo", *tags[: chance.randrange(8, 30)]]), encoding="utf-8")
    return folder


def _python(data: Path, model: Path) -> Features:
    def begin() -> float:
        def watch(_: object) -> None:
            raise _Begun(time.perf_counter())

        try:
            tagloom.train(data, model, data.with_name(f"run-{next(_NUMBERS)}"), watch=watch)
        except _Begun as begun:
            return begun.args[0]
        raise AssertionError

    return {
        "check": lambda: tagloom.check(data),
        "captions": lambda: list(tagloom.captions(data, shuffle_tags=True)),
        "exposure": lambda: tagloom.exposure(data, shuffle_tags=True),
        "start": begin,
    }


def _command_line(data: Path, model: Path) -> Features:
    def run(*arguments: object) -> Callable[[], object]:
        return lambda: subprocess.run([*kit.TAGLOOM, *map(str, arguments)], check=True, capture_output=True)

    features = {name: run(name, data, "--shuffle_tags") for name in ("check", "captions", "exposure")}
    return features | {"start": run("train", "--data", data, "--model", model, "--out", f"{data}-run", "--no_start")}


def _nodes(comfy: Any, data: Path) -> Features:
    graph = comfy_host.chain(data, name := f"run-{next(_NUMBERS)}", steps=100)
    train, graph["cut"][1]["max_tokens"] = graph.pop("train"), 75

    def show(kind: str, **inputs: object) -> Callable[[], object]:
        return lambda: comfy.run(graph | {"show": (kind, {"captions": ["cut", 0]} | inputs)})

    def begin() -> float:
        job = comfy.queue(graph | {"train": train})
        kit.wait_for(comfy.workers)
        moment = time.perf_counter()
        comfy.call("/interrupt", {"prompt_id": job})
        comfy.wait(job)
        assert EventReader(comfy.run_named(name).events).read().status == "stopped"
        return moment

    return {
        "check": lambda: comfy.run({"load": graph["load"]}),
        "captions": show("TagloomPreviewCaptions", image_number=7, name_contains="", first_epoch=0, epochs=4),
        "exposure": show("TagloomTagExposure", epochs=10, tags_shown=30),
        "start": begin,
    }


def until(tab: Any, view: str, words: str) -> None:
    shows = f"(words) => document.querySelector('#tagloom-{view}')?.textContent.includes(words)"
    tab.page.wait_for_function(shows, arg=words, timeout=600_000)


def _tab(tab: Any, data: Path, model: Path, images: int) -> Features:
    def after(action: Callable[[], object], view: str, words: str) -> Callable[[], object]:
        return lambda: (action(), until(tab, view, words))

    def begin() -> float:
        tab.press("Train")
        tab.fill(model=model, name=(name := f"run-{next(_NUMBERS)}"))
        tab["train"].click()
        while not (data.with_name("runs") / name / "worker.log").exists():
            tab.page.wait_for_timeout(20)
        moment = time.perf_counter()
        tab["stop"].click()
        until(tab, "status", "Stopped")
        return moment

    return {
        "check": after(lambda: (tab.fill(data=data), tab["load"].click()), "report", f"{images} images at"),
        "captions": after(lambda: (tab.press("Captions"), tab.fill(max_tokens=60)), "preview", "of 60 tokens"),
        "exposure": after(lambda: tab.fill(max_tokens=2), "exposure", "never)"),
        "start": begin,
    }
