"""Planning, tagging, editing and the report through the nodes and the tab, against the command line.

The tagger and the model are tiny, so that what is timed is Tagloom's own work around them.
"""

import subprocess
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from interfaces_bench import Features, comfy_host, kit, seconds_of, tab_driver, until, write_photographs
from taggers import write_colour_tagger

from tagloom.engine.demo.model import write_model

_PASSES = 400


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    comfy = comfy_host.Comfy(scratch / "comfy")
    model = comfy.base / "models" / "checkpoints" / "demo.safetensors"
    write_model(scratch / "demo")
    kit.loaded(scratch / "demo").export(model, {}, {})
    tagger = write_colour_tagger(scratch / "tagger")
    runs = comfy.base / "output" / "tagloom"
    port = kit.free_port()
    server = subprocess.Popen([*kit.TAGLOOM, "ui", "--port", str(port), "--runs", runs], stdout=subprocess.DEVNULL)
    try:
        kit.wait_for(lambda: kit.listening(port))
        for images in (20, 200 if options.tiny else 20_000):
            data = write_photographs(scratch / f"data-{images}", images)
            graph = comfy_host.chain(data, f"run-{images}", steps=2, family="demo")
            graph["cut"][1]["max_tokens"] = 75
            comfy.run(graph)
            run = runs / f"run-{images}"
            with kit.browser_page(f"http://127.0.0.1:{port}") as page:
                tab = tab_driver.Tab(page)
                tab.load(data, f"{images} images at")
                interfaces = {
                    "command line": _command_line(data, model, tagger, run),
                    "nodes": _nodes(comfy, graph, data, tagger),
                    "tab": _tab(tab, model, tagger, images),
                }
                baseline: dict[str, float] = {}
                for interface, features in interfaces.items():
                    for name, feature in features.items():
                        (run / "report" / "report.json").unlink(missing_ok=True)
                        seconds = seconds_of(feature)
                        yield f"{name}, {images} images: {interface}", "s", seconds, baseline.setdefault(name, seconds)
                        if name in ("tag", "rename"):
                            _command("undo", data)()
                        if (name, interface) == ("rename", "tab"):
                            tab.load(data, f"{images} images at")
    finally:
        server.kill()
        comfy.kill()


def _command(*arguments: object) -> Callable[[], object]:
    return lambda: subprocess.run([*kit.TAGLOOM, *map(str, arguments)], check=True, capture_output=True)


def _command_line(data: Path, model: Path, tagger: Path, run: Path) -> Features:
    return {
        "plan": _command("plan", "--data", data, "--model", model),
        "report": _command("report", run, "--passes", _PASSES),
        "search": _command("edit", data, "--with_tag", "a photo"),
        "rename": _command("edit", data, "--rename_tags", "a photo -> a picture"),
        "tag": _command("tag", data, "--tagger", tagger, "--existing", "append"),
    }


def _nodes(comfy: Any, graph: dict[str, Any], data: Path, tagger: Path) -> Features:
    planning = (graph["train"][0], graph["train"][1] | {"action": "plan"})
    reporting = ("TagloomLearningReport", {"state": ["train", 0], "passes": _PASSES})
    tagging = ("TagloomTagImages", {"folder": str(data), "tagger": str(tagger), "existing": "append"})
    return {
        "report": lambda: comfy.run(graph | {"report": reporting}),
        "plan": lambda: comfy.run(graph | {"train": planning}),
        "tag": lambda: comfy.run({"tag": tagging}),
    }


def _tab(tab: Any, model: Path, tagger: Path, images: int) -> Features:
    def plan() -> None:
        tab.press("Train")
        tab.fill(model=model)
        tab["plan"].click()
        until(tab, "advice", "By count")

    def report() -> None:
        tab.press("Runs")
        tab.press("How much is measured")
        tab.fill(passes=_PASSES)
        tab["measure"].click()
        until(tab, "learned", "The best save")

    def search() -> None:
        tab.fill(find="not a photo")
        until(tab, "paging", f"0 of {images}")

    def rename() -> None:
        tab.fill(find="")
        tab.press("Edit the shown images")
        tab.fill(edit_rename_tags="a photo -> a picture")
        until(tab, "apply", f"Change {images}")
        tab["apply"].click()
        until(tab, "edited", str(images))

    def tag() -> None:
        tab.press("Write captions with a tagger")
        tab.fill(tagger=tagger)
        tab["existing"].locator("input[value=append]").check()
        tab["tag"].click()
        until(tab, "tagging", "Tagged")

    return {"search": search, "rename": rename, "tag": tag, "plan": plan, "report": report}
