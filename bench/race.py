"""Tagloom and its rivals on one job, each in a process of its own and timed from outside."""

import json
import shutil
import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageOps
from safetensors.torch import load, save_file
from stopwatch import CUDA, Result, watch

from tagloom.engine.checkpoints.finder import find_checkpoint
from tagloom.engine.families.sd.blank import blank_configs, write_blank_model
from tagloom.engine.families.table import open_model
from tagloom.engine.processes import own_command
from tagloom.engine.settings import TrainSettings

RANK, REPEATS = 16, 100
FAMILIES = {"sd15": ("SD 1.5", 512), "sdxl": ("SDXL", 1024)}
# The photographs ship with scikit-image. The captions are model-labelled.
_PHOTOGRAPHS = {
    "astronaut": "a photo of an astronaut, orange suit, smile, flag, helmet, portrait",
    "chelsea": "a photo of a cat, tabby, green eyes, close-up, whiskers",
    "coffee": "a photo of a cup of coffee, red saucer, spoon, wooden table, from above",
    "rocket": "a photo of a rocket, launch pad, towers, dusk, lights",
}
_KOHYA_TOKENIZERS = ("openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k")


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

    def rivals(self) -> dict[str, Callable[[], Result]]:
        """Those whose checkouts were named. kohya knows only the real sizes."""
        kohya = {"kohya": self.kohya} if self.options.kohya and not self.options.tiny else {}
        return kohya | ({"OneTrainer": self.onetrainer} if self.options.onetrainer else {})

    def ours(self) -> Result:
        run = self.scratch / uuid.uuid4().hex
        settings = {"data": self._data(), "model": self._file(), "out": run, "shuffle_tags": True} | self._settings()
        start, result = time.time(), watch(own_command("train", *_flags(settings)))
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
        return watch([sys.executable, str(Path(__file__).with_name("plain_loop.py")), json.dumps(settings)])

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
        return watch([*command, *(f"--{switch}" for switch in switches)], self.steps)

    def onetrainer(self) -> Result:
        """At its fastest: cached latents and text, a fused optimizer, no checkpointing, and compiled on a GPU."""
        lora, half = self.mode == "lora", "BFLOAT_16" if CUDA else "FLOAT_32"
        (work := self.scratch / f"onetrainer-{self.family}-{self.resolution}").mkdir(exist_ok=True)
        photographs = {"path": str(self._data()), "include_subdirectories": True, "balancing": REPEATS}
        settings = {
            "model_type": {"sd15": "STABLE_DIFFUSION_15", "sdxl": "STABLE_DIFFUSION_XL_10_BASE"}[self.family],
            "base_model_name": str(self._folder()),
            "training_method": "LORA" if lora else "FINE_TUNE",
            "concepts": [photographs | {"seed": 0, "text": {"enable_tag_shuffling": True}}],
            "samples": [],
            "workspace_dir": str(work),
            "cache_dir": str(work / "cache"),
            "resolution": str(self.resolution),
            "aspect_ratio_bucketing": False,  # the photographs are square, and at a tiny size it fails
            "batch_size": self.batch_size,
            "train_device": "cuda" if CUDA else "cpu",
            "train_dtype": half,
            "compile": CUDA,
            "unet": {"weight_dtype": half if lora else "FLOAT_32", "gradient_checkpointing": False},
            "optimizer": {"optimizer": "ADAMW", "fused": True, "stochastic_rounding": False},
            "clear_cache_before_training": False,
            "tensorboard": False,
        } | {name: {"train": False, "weight_dtype": half} for name in ("text_encoder", "text_encoder_2")}
        settings |= {"lora_rank": RANK, "lora_alpha": RANK, "layer_filter": "attentions"} if lora else {}
        (preset := work / "preset.json").write_text(json.dumps(settings), encoding="utf-8")
        (config := work / "config.json").write_text("{}", encoding="utf-8")  # beside a preset, it is not migrated
        checkout = Path(self.options.onetrainer)  # it finds its own modules only from there
        flags = _flags({"preset-path": preset, "config-path": config})
        return watch(
            [self.options.onetrainer_python or sys.executable, "scripts/train.py", *flags], self.steps, checkout
        )

    def _settings(self) -> dict[str, object]:
        settings = {name: getattr(self, name) for name in ("mode", "resolution", "batch_size", "steps")}
        return settings | {"rank": RANK}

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
            # Published models have this prefix and OneTrainer needs it, but the newest transformers saves without.
            clip = load((file := folder / "text_encoder" / "model.safetensors").read_bytes())
            save_file(
                {"text_model." + k.removeprefix("text_model."): t for k, t in clip.items()}, file, {"format": "pt"}
            )
        return folder

    def _file(self) -> Path:
        if not (file := self.scratch / f"{self.family}.safetensors").exists():
            open_model(find_checkpoint(str(self._folder())), TrainSettings()).export(file, {}, {})
        return file


def _flags(settings: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]
