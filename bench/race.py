"""Tagloom and its rivals on one job, each in a process of its own and timed from outside."""

import json
import shutil
import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import skimage.data
import torch
from PIL import Image, ImageOps
from safetensors.torch import load, save_file
from stopwatch import CUDA, Result, watch
from turns import Turns

from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.families import table
from tagloom.engine.families.table import open_model
from tagloom.engine.jobs.processes import own_command
from tagloom.engine.model_files.finder import find_checkpoint
from tagloom.engine.runs.run import Run
from tagloom.engine.runs.setup import create_run, plan_job
from tagloom.engine.settings import TrainSettings

RANK = 16
REPEATS = 100
_FAR_END = 10**5  # steps. A contestant is ended long before
FAMILIES = {"sd15": ("SD 1.5", 512), "sdxl": ("SDXL", 1024), "anima": ("Anima", 1024), "flux": ("FLUX.1", 1024)}
_ASPECTS = (1, 2 / 3, 3 / 2, 3 / 4, 4 / 3, 9 / 16)
_ONETRAINER_TYPES = {
    "sd15": "STABLE_DIFFUSION_15",
    "sdxl": "STABLE_DIFFUSION_XL_10_BASE",
    "anima": "ANIMA",
    "flux": "FLUX_DEV_1",
}
_OFFLOADED = {("flux", 8): (0.7, 0.9), ("flux", 12): (0.35, 0.5, 0.9)}  # OneTrainer's shares, by GB
_ONETRAINER_LAYERS = {"anima": "attn1,attn2,ff", "flux": "attn,ff.net,ff_context.net,proj_mlp,proj_out"}
# The photographs ship with scikit-image. The captions are model-labelled.
_PHOTOGRAPHS = {
    "astronaut": "a photo of an astronaut, orange suit, smile, flag, helmet, portrait",
    "chelsea": "a photo of a cat, tabby, green eyes, close-up, whiskers",
    "coffee": "a photo of a cup of coffee, red saucer, spoon, wooden table, from above",
    "rocket": "a photo of a rocket, launch pad, towers, dusk, lights",
}
_KOHYA_TOKENIZERS = ("openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k")


@dataclass
class Race:
    scratch: Path
    options: Namespace
    family: str
    resolution: int
    steps: int
    mode: str = "lora"
    batch_size: int = 1
    mixed: bool = False  # photographs of six shapes, in place of square ones
    turns: Turns | None = None  # where it shares the card
    limit: int = 0  # the bytes that each contestant then has of it

    @property
    def title(self) -> str:
        kind = {"lora": "LoRA", "full": "full"}[self.mode]
        return f"{FAMILIES[self.family][0]} {kind}, {self.resolution} px, batch {self.batch_size}"

    def rivals(self) -> dict[str, Callable[[], Result]]:
        """Those whose checkouts were named. kohya knows only the real sizes."""
        kohya = {"kohya": self.kohya} if self.options.kohya and not self.options.tiny else {}
        return kohya | ({"OneTrainer": self.onetrainer} if self.options.onetrainer else {})

    def rivals_by_memory(self, card: int) -> dict[str, list[Callable[..., Result]]]:
        """Each one's settings, from the fastest to the leanest. kohya is set up only for SD."""
        rivals: dict[str, list[Callable[..., Result]]] = {}
        if "kohya" in self.rivals() and self._is_sd:
            checkpointing = partial(self.kohya, checkpointing=True)
            tries = [checkpointing, partial(checkpointing, fp8=True)]
            if card == 8:  # SDXL's weights alone would nearly fill it
                tries.pop(0)
            elif card == 24 and self.batch_size == 1:
                tries.insert(0, self.kohya)
            rivals["kohya"] = tries
        if self.options.onetrainer:
            lean = partial(self.onetrainer, checkpointing=True)  # only then does it compile a UNet's blocks
            if self._is_sd:
                rivals["OneTrainer, compiled"] = [lean, partial(lean, int8=True)]
            else:
                shares = _OFFLOADED.get((self.family, card), (0, 0.5))
                rivals["OneTrainer, compiled"] = [partial(lean, int8=True, offloaded=share) for share in shares]
            if self._is_sd and card == 24 and self.batch_size == 1:
                rivals["OneTrainer"] = [self.onetrainer]
        if not rivals and self._is_sd and card == 24 and self.batch_size == 1:
            rivals["diffusers + peft"] = [self.plain]
        return rivals

    def prepare(self) -> None:
        self._data()
        self._model()

    def share(self, turns: Turns, limit: int) -> None:
        self.turns = turns
        self.limit = limit

    def ours(self) -> Result:
        run = Run(self.scratch / uuid.uuid4().hex)
        command = own_command("train", *_flags(self._our_settings() | {"out": run.folder}))
        result = watch(command, self.steps, step_times=partial(_step_times, run))
        _tell(run, self.title)
        shutil.rmtree(run.folder)
        return result

    def our_worker(self, name: str, **more: object) -> Result:
        """On a shared card."""
        assert self.turns
        values = self._our_settings() | more
        job = plan_job(CaptionSet.from_settings(values), TrainSettings.pick(values))
        run = create_run(self.scratch / uuid.uuid4().hex, job)
        script = Path(__file__).with_name("shared_worker.py")
        command = [sys.executable, str(script), str(self.turns.folder), str(run.folder)]
        try:
            return self.turns.watch(
                self.limit, command, None, partial(_step_times, run), partial(self._profile, run, name)
            )
        finally:
            _tell(run, name)
            shutil.rmtree(run.folder)

    def _our_settings(self) -> dict[str, object]:
        """As the start of a long run, which is worth compiling."""
        own = {"data": self._data(), "model": self._model(), "steps": _FAR_END, "shuffle_tags": True}
        return self._settings() | own | {"save_every": _FAR_END}

    def _profile(self, run: Run, name: str) -> None:
        if not self.options.profiles:
            return
        (run.folder / "profile").touch()
        deadline = time.monotonic() + 30
        while not (run.folder / "profile.txt").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        for table_file in run.folder.glob("profile.txt"):
            shutil.copyfile(table_file, Path(self.options.profiles, f"{name}.txt"))

    def _watch(self, command: list[str], folder: Path | None = None) -> Result:
        if self.turns:
            return self.turns.watch(self.limit, command, folder)
        return watch(command, self.steps, folder)

    def plain(self) -> Result:
        settings = self._settings() | {"model": str(self._folder()), "data": str(self._data()), "steps": _FAR_END}
        script = Path(__file__).with_name("plain_loop.py")
        return self._watch([sys.executable, str(script), json.dumps(settings)])

    def kohya_paths(self) -> dict[str, Path]:
        for name in _KOHYA_TOKENIZERS:
            shutil.copytree(self._folder() / "tokenizer", self.scratch / "tokenizers" / name, dirs_exist_ok=True)
        return {
            "pretrained_model_name_or_path": self._file(),
            "train_data_dir": self._data(),
            "output_dir": self.scratch / "kohya",
            "tokenizer_cache_dir": self.scratch / "tokenizers",
        }

    def kohya(self, checkpointing: bool = False, fp8: bool = False) -> Result:
        """At its fastest: cached latents, SDPA and a fused optimizer."""
        lora = self.mode == "lora"
        prefix = "sdxl_" if self.family == "sdxl" else ""
        settings = {
            **self.kohya_paths(),
            "resolution": self.resolution,
            "max_bucket_reso": 2 * self.resolution,  # else it would shrink the pictures that are not square
            "train_batch_size": self.batch_size,
            "max_train_steps": _FAR_END,
            "caption_extension": ".txt",
            "optimizer_args": f"fused={CUDA or torch.__version__ >= '2.4'}",
            "mixed_precision": "bf16" if CUDA else "no",
            "max_data_loader_n_workers": 2 if CUDA else 0,
        }
        lora_settings = {"network_module": "networks.lora", "network_dim": RANK, "network_alpha": RANK}
        settings |= lora_settings if lora else {"stop_text_encoder_training": -1}
        switches = [
            "sdpa",
            "shuffle_caption",
            "cache_latents",
            "highvram",
        ]
        optional = {
            "network_train_unet_only": lora,
            "gradient_checkpointing": checkpointing,
            "enable_bucket": self.mixed,
            "cache_latents_to_disk": not self.turns,  # two at once would write the same files
            "persistent_data_loader_workers": CUDA,
            "fp8_base": fp8,
        }
        switches += [switch for switch, is_on in optional.items() if is_on]
        script = Path(self.options.kohya, prefix + ("train_network.py" if lora else "train_db.py"))
        command = [self.options.kohya_python or sys.executable, str(script), *_flags(settings)]
        return self._watch([*command, *(f"--{switch}" for switch in switches)])

    def onetrainer(self, checkpointing: bool = False, int8: bool = False, offloaded: float = 0) -> Result:
        """At its fastest: cached latents and text, a fused optimizer, and compiled on a GPU."""
        lora = self.mode == "lora"
        half = "BFLOAT_16" if CUDA else "FLOAT_32"
        (work := self.scratch / self._onetrainer_folder()).mkdir(exist_ok=True)
        denoiser = {
            "train": True,
            "weight_dtype": "INT_W8A8" if int8 else half if lora else "FLOAT_32",
            "gradient_checkpointing": checkpointing,
            "offload_fraction": offloaded,
        }
        layers = _ONETRAINER_LAYERS.get(self.family, "attentions")
        photographs = {"path": str(self._data()), "include_subdirectories": True, "balancing": REPEATS}
        settings = {
            "model_type": _ONETRAINER_TYPES[self.family],
            "base_model_name": str(self._folder()),
            "training_method": "LORA" if lora else "FINE_TUNE",
            "concepts": [photographs | {"seed": 0, "text": {"enable_tag_shuffling": True}}],
            "samples": [],
            "workspace_dir": str(work),
            "cache_dir": str(work / "cache"),
            "resolution": str(self.resolution),
            "aspect_ratio_bucketing": self.mixed and not self.options.tiny,  # at a tiny size it fails
            "batch_size": self.batch_size,
            "train_device": "cuda" if CUDA else "cpu",
            "train_dtype": half,
            "compile": CUDA,
            "unet" if self._is_sd else "transformer": denoiser,
            "optimizer": {"optimizer": "ADAMW", "fused": True, "stochastic_rounding": False},
            "clear_cache_before_training": False,
            "tensorboard": False,
            "dataloader_threads": 1,  # two could encode two pictures at once, and run out
            "quantization": {"layer_filter": layers},
        } | {name: {"train": False, "weight_dtype": half} for name in ("text_encoder", "text_encoder_2")}
        if self.family == "flux":  # it puts all of T5 on the card while it caches
            settings["text_encoder_2"] = {"train": False, "weight_dtype": "FLOAT_8"}
        settings |= {"lora_rank": RANK, "lora_alpha": RANK, "layer_filter": layers} if lora else {}
        (preset := work / "preset.json").write_text(json.dumps(settings), encoding="utf-8")
        (config := work / "config.json").write_text("{}", encoding="utf-8")  # beside a preset, it is not migrated
        checkout = Path(self.options.onetrainer)  # it finds its own modules only from there
        flags = _flags({"preset-path": preset, "config-path": config})
        return self._watch([self.options.onetrainer_python or sys.executable, "scripts/train.py", *flags], checkout)

    def _onetrainer_folder(self) -> str:
        """It keeps its caches there, which two at once would spoil."""
        return uuid.uuid4().hex if self.turns else f"onetrainer-{self.family}-{self.resolution}"

    def _settings(self) -> dict[str, object]:
        settings = {name: getattr(self, name) for name in ("mode", "resolution", "batch_size", "steps")}
        return settings | {"rank": RANK}

    @property
    def _is_sd(self) -> bool:
        return table.FAMILIES[self.family].is_whole

    def _model(self) -> Path:
        return self._file() if self._is_sd else self._folder()

    def _data(self) -> Path:
        aspects = _ASPECTS if self.mixed else _ASPECTS[:1]
        folder = self.scratch / f"data-{self.resolution}-{len(aspects)}" / f"{REPEATS}_photo"
        if not folder.exists():
            folder.mkdir(parents=True)
            for (name, caption), (number, aspect) in product(_PHOTOGRAPHS.items(), enumerate(aspects)):
                size = round(self.resolution * aspect**0.5), round(self.resolution / aspect**0.5)
                ImageOps.fit(Image.fromarray(getattr(skimage.data, name)()), size).save(folder / f"{name}{number}.jpg")
                (folder / f"{name}{number}.txt").write_text(caption, encoding="utf-8")
        return folder.parent

    def _folder(self) -> Path:
        folder = self.scratch / self.family
        if not folder.exists():
            spec = table.FAMILIES[self.family]
            roomy = CUDA and torch.cuda.mem_get_info()[0] > 60e9  # a CPU takes minutes to draw the weights
            with torch.device("cuda" if roomy else "cpu"):
                dtype = torch.float16 if self._is_sd else torch.bfloat16
                spec.write_blank_model(folder, spec.blank_configs(self.options.tiny), dtype)
            torch.cuda.empty_cache()
            if self.family == "anima":
                return folder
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


def _events(run: Run, kind: str) -> list[dict[str, Any]]:
    lines = run.events.read_text(encoding="utf-8").split("\n")[:-1] if run.events.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def _step_times(run: Run) -> dict[int, float]:
    return {event["first_step"] + len(event["values"]) - 1: event["time"] for event in _events(run, "losses")}


def _tell(run: Run, title: str) -> None:
    """Its notes, each with its seconds since the worker began."""
    start = min((event["time"] for event in _events(run, "started")), default=0)
    notes = [f"  {event['time'] - start:.0f} s: {event['text']}" for event in _events(run, "note")]
    print("\n".join([title, *notes]), file=sys.stderr)


def _flags(settings: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]
