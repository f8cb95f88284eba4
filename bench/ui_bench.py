"""The front ends' server time, against the budgets that they are meant to keep."""

import io
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import gradio as gr
import skimage.data
from PIL import Image
from synthetic import write_dataset

from tagloom.ui.captions_panel import CaptionsPanel
from tagloom.ui.dataset_panel import DatasetPanel
from tagloom.ui.host import Host
from tagloom.ui.library import Library
from tagloom.ui.widgets import Form

# Each imports what its host has loaded already, and then times our part.
_TIMED = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
_TAB = "import gradio, numpy, psutil, safetensors, tokenizers, yaml; gradio.Blocks(); " + _TIMED.format(
    "from tagloom.ui.tab import Host, build_tab; build_tab(Host())"
)
_PACK = (
    "import sys, filelock, numpy, safetensors, tokenizers, torch, tqdm, yaml, PIL.Image; "
    "from unittest.mock import Mock; "
    "sys.modules |= dict.fromkeys('folder_paths comfy comfy.utils comfy_execution.graph server'.split(), Mock()); "
) + _TIMED.format("import tagloom.nodes")


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    count = 300 if options.tiny else 10_000
    data, library = write_dataset(scratch / "data", count, "yaml"), Library(Host(str(scratch)))
    Image.fromarray(skimage.data.coffee()).resize((3000, 2000)).save(photograph := io.BytesIO(), "JPEG", quality=92)
    for path in sorted(data.glob("*.png"))[:48]:
        path.rename(path.with_suffix(".jpg")).write_bytes(photograph.getvalue())
    with gr.Blocks():
        captions, dataset = CaptionsPanel(library, form := Form()), DatasetPanel(library, form)
    values = {"data": str(data), "shuffle_tags": True}
    library.check(values)
    for title, name, start in (("a setting", "max_tokens", 40), ("the epoch", "epoch", 0), ("the image", "image", 25)):
        times = [_milliseconds(captions.preview, values | {name: start + number}) for number in range(15)]
        yield (
            f"Preview with {count} images after a change of {title}, against its budget",
            "ms",
            statistics.median(times),
            100,
        )
    sent = io.BytesIO()
    for image, _ in dataset.gallery(values)["gallery"]:
        image.save(sent, "PNG")
    yield "A gallery page as PNG, against its originals", "MB", sent.tell() / 1e6, 24 * photograph.tell() / 1e6
    for title, script, budget in (("Building the tab", _TAB, 500), ("Loading the nodes", _PACK, 200)):
        seconds = [float(subprocess.check_output([sys.executable, "-c", script], cwd=scratch)) for _ in range(3)]
        yield f"{title}, against its budget", "ms", 1000 * statistics.median(seconds), budget


def _milliseconds(handler: Callable[[dict[str, object]], dict[str, str]], values: dict[str, object]) -> float:
    start = time.perf_counter()
    assert "tagloom-chip" in handler(values)["preview"]
    return 1000 * (time.perf_counter() - start)
