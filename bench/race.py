"""Tagloom and its rivals on one job, each in a process of its own and timed from outside."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import uuid
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import skimage.data
import torch
from PIL import Image, ImageOps

from tagloom.engine.models.family import open_model
from tagloom.engine.models.finder import find_checkpoint
from tagloom.engine.models.sd.blank import blank_configs, write_blank_model
from tagloom.engine.processes import own_command
from tagloom.engine.settings import TrainSettings

RANK, REPEATS, CUDA = 16, 100, torch.cuda.is_available()
FAMILIES = {"sd15": ("SD 1.5", 512), "sdxl": ("SDXL", 1024)}
# The photographs ship with scikit-image. The captions are model-labelled.
_PHOTOGRAPHS = {
    "astronaut": "a photo of an astronaut, orange suit, smile, flag, helmet, portrait",
    "chelsea": "a photo of a cat, tabby, green eyes, close-up, whiskers",
    "coffee": "a photo of a cup of coffee, red saucer, spoon, wooden table, from above",
    "rocket": "a photo of a rocket, launch pad, towers, dusk, lights",
}
_KOHYA_TOKENIZERS = ("openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k")


class Result(NamedTuple):
    times: dict[int, float]  # seconds from the start to the end of some steps
    peak_gb: float  # on the card, or else in RAM

    @property
    def pace(self) -> float:
        """Seconds per step, over the last two thirds."""
        last = max(self.times)
        first = min(step for step in self.times if step >= last / 3)
        return (self.times[last] - self.times[first]) / (last - first)

    @property
    def first_step(self) -> float:
        """On a GPU, Tagloom reports every tenth step."""
        return self.times[min(self.times)] - (min(self.times) - 1) * self.pace


@dataclass(frozen=True)
class Race:
    scratch: Path
    options: Namespace
    family: str
    resolution: int
    steps: int
    mode: str = "lora"
    batch_size: int = 1

    @property
    def title(self) -> str:
        kind = {"lora": "LoRA", "full": "full"}[self.mode]
        return f"{FAMILIES[self.family][0]} {kind}, {self.resolution} px, batch {self.batch_size}"

    @property
    def with_kohya(self) -> bool:
        return bool(self.options.kohya) and not self.options.tiny  # it knows only the real sizes

    def ours(self) -> Result:
        run = self.scratch / uuid.uuid4().hex
        settings = {"data": self._data(), "model": self._file(), "out": run, "shuffle_tags": True} | self._settings()
        start, result = time.time(), _watch(own_command("train", *_flags(settings)))
        events = map(json.loads, (run / "events.jsonl").read_text(encoding="utf-8").splitlines())
        times = {}
        for event in events:
            if event["event"] == "losses":
                times[event["first_step"] + len(event["values"]) - 1] = event["time"] - start
            elif event["event"] == "note":
                print(event["text"], file=sys.stderr)
        shutil.rmtree(run)
        return result._replace(times=times)

    def plain(self, compiled: bool = False) -> Result:
        settings = {"model": str(self._folder()), "data": str(self._data()), "compiled": compiled} | self._settings()
        return _watch([sys.executable, str(Path(__file__).with_name("plain_loop.py")), json.dumps(settings)])

    def kohya(self) -> Result:
        """At its fastest: cached latents, SDPA, a fused optimizer and no checkpointing."""
        for name in _KOHYA_TOKENIZERS:
            shutil.copytree(self._folder() / "tokenizer", self.scratch / "tokenizers" / name, dirs_exist_ok=True)
        lora, prefix = self.mode == "lora", "sdxl_" * (self.family == "sdxl")
        settings = {
            "pretrained_model_name_or_path": self._file(),
            "train_data_dir": self._data(),
            "output_dir": self.scratch / "kohya",
            "tokenizer_cache_dir": self.scratch / "tokenizers",
            "resolution": self.resolution,
            "train_batch_size": self.batch_size,
            "max_train_steps": self.steps,
            "caption_extension": ".txt",
            "optimizer_args": f"fused={CUDA or torch.__version__ >= '2.4'}",
            "mixed_precision": "bf16" if CUDA else "no",
            "max_data_loader_n_workers": 2 * CUDA,
        }
        lora_settings = {"network_module": "networks.lora", "network_dim": RANK, "network_alpha": RANK}
        settings |= lora_settings if lora else {"stop_text_encoder_training": -1}
        switches = [
            "sdpa",
            "shuffle_caption",
            "cache_latents",
            "cache_latents_to_disk",
            *["network_train_unet_only"] * lora,
        ]
        script = Path(self.options.kohya, prefix + ("train_network.py" if lora else "train_db.py"))
        command = [self.options.kohya_python or sys.executable, str(script), *_flags(settings)]
        return _watch([*command, *(f"--{switch}" for switch in switches)], self.steps)

    def _settings(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("mode", "resolution", "batch_size", "steps")} | {"rank": RANK}

    def _data(self) -> Path:
        if not (folder := self.scratch / f"data-{self.resolution}" / f"{REPEATS}_photo").exists():
            folder.mkdir(parents=True)
            for name, caption in _PHOTOGRAPHS.items():
                ImageOps.fit(Image.fromarray(getattr(skimage.data, name)()), (self.resolution,) * 2).save(
                    folder / f"{name}.jpg"
                )
                (folder / f"{name}.txt").write_text(caption, encoding="utf-8")
        return folder.parent

    def _folder(self) -> Path:
        if not (folder := self.scratch / self.family).exists():
            write_blank_model(folder, self.family, blank_configs(self.family, self.options.tiny), torch.float16)
        return folder

    def _file(self) -> Path:
        if not (file := self.scratch / f"{self.family}.safetensors").exists():
            open_model(find_checkpoint(str(self._folder())), TrainSettings()).export(file, {}, {})
        return file


def _flags(settings: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def _watch(command: list[str], enough: int | None = None) -> Result:
    """Notes when each step's loss is printed. It is ended after `enough` steps, which saves waiting for its files."""
    idle, peak, times, said = _used(None), [0], {}, b""
    start, process = time.time(), psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def sample() -> None:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak[0] = max(peak[0], _used(process) - idle)
            time.sleep(0.1)

    (sampler := threading.Thread(target=sample)).start()
    while enough not in times and (more := os.read(process.stdout.fileno(), 1 << 16)):
        said = said[-4000:] + more
        for step in re.findall(rb"steps:.*? (\d+)/\d+ \[", more):
            times.setdefault(int(step), time.time() - start)
    if enough in times:
        for member in (*process.children(recursive=True), process):
            member.kill()
    elif process.wait():
        raise SystemExit(f"{' '.join(command)} failed:\n{said.decode(errors='replace')}")
    sampler.join()
    times.pop(0, None)
    return Result(times, peak[0] / 1e9)


def _used(process: psutil.Process | None) -> int:
    if CUDA:
        free, total = torch.cuda.mem_get_info()
        return total - free
    return sum(p.memory_info().rss for p in (process, *process.children(recursive=True))) if process else 0
