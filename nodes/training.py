"""The node that trains."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import folder_paths
from comfy import model_management
from comfy_execution.graph import ExecutionBlocker

from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.images.loading import load_pixels
from ..engine.families.table import family_of
from ..engine.files import safe_name
from ..engine.runs.account import Account
from ..engine.runs.charts import loss_chart
from ..engine.runs.delivery import deliver
from ..engine.runs.job import Job
from ..engine.runs.reports import describe_plan, diagnose
from ..engine.runs.run import Run
from ..engine.runs.setup import create_named_run, plan_job
from ..engine.runs.state import State
from ..engine.runs.worker import Worker
from ..engine.settings import TrainSettings
from ..engine.settings.config import overlaid
from ..engine.settings.presets import with_samples
from ..engine.settings.training_groups import DEFAULT_STEPS
from .display import Meter, free_gpu, showing
from .images import to_tensor
from .inputs import CAPTIONS_INPUT, NODE_ID, STATE, TRAIN_SETTINGS, Inputs, Node, widget
from .wiring import MODEL_FOLDERS, checkpoint_path

_RECOUNTED = "This model counts T5 tokens, unlike the previews. Give it a Token Truncate with the tokenizer t5."
_MOST_SAMPLES = 32
_NOT_HANDED_ON = {"preset": "none", "not_honoured": None, "accept_recipe": False}
_ACTIONS = ("train", "plan", "doctor")
_ACTION_HELP = "plan only says how much VRAM and time it would take. doctor tries which fast ways work on your GPU."


class TrainStep(Node):
    DESCRIPTION = "Trains on the captions, and puts the result in your LoRA or checkpoint list. It replaces no file."
    RETURN_TYPES = (STATE, "STRING", "IMAGE", "IMAGE")
    RETURN_NAMES = ("state", "file", "loss_chart", "samples")
    OUTPUT_TOOLTIPS = (
        "For Load State or Apply State, or for another Train Step to train on.",
        "The path of the trained model.",
        "The loss, with that of earlier Train Steps.",
        f"The latest {_MOST_SAMPLES} samples, oldest first.",
    )
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {
            "required": CAPTIONS_INPUT
            | {
                "checkpoint": (
                    list(dict.fromkeys(chain(*map(folder_paths.get_filename_list, MODEL_FOLDERS)))),
                    {"tooltip": "The model to start from."},
                ),
                "mode": widget(
                    "mode", tooltip="A small LoRA, LoKr or LoHa, or the full model. auto: the recipe's, or lora."
                ),
                "steps": widget(
                    "steps",
                    tooltip=f"How many steps it trains. 0: as the preset or the settings say, or {DEFAULT_STEPS}.",
                ),
                "name": ("STRING", {"default": "tagloom", "tooltip": "The name of the trained file."}),
            },
            "optional": {
                "settings": (TRAIN_SETTINGS, {"tooltip": "From the settings nodes."}),
                "state": (STATE, {"tooltip": "An earlier Train Step's state, to go on from."}),
                "preset": widget("preset"),
                "action": (list(_ACTIONS), {"default": "train", "tooltip": _ACTION_HELP}),
            },
            "hidden": NODE_ID,
        }

    def run(
        self,
        captions: CaptionSet,
        checkpoint: str,
        name: str,
        settings: dict[str, Any] | None = None,
        state: State | None = None,
        action: str = "train",
        node_id: str | None = None,
        **values: Any,
    ) -> dict[str, Any]:
        if action == "doctor":
            free_gpu()
            return _only_showing(diagnose())
        name = safe_name(name)
        meter = Meter(node_id)
        own = {key: value for key, value in values.items() if value not in (0, "auto", "none")}
        earlier = asdict(Run.of(state).settings()) | _NOT_HANDED_ON if state else {}
        wanted = with_samples(
            TrainSettings.pick(overlaid(earlier, settings or {}, own, {"model": checkpoint_path(checkpoint)}))
        )
        job = plan_job(captions, wanted, state, meter.checking)
        if action == "plan":
            free_gpu()
            return _only_showing(describe_plan(job))
        run = create_named_run(Path(folder_paths.get_output_directory(), "tagloom"), name, job, reuse=True)
        if not run.has_result():
            _train(run, meter)
        delivered = deliver(run.result, _models_folder(job), name)
        account = Account.read(run)
        meter.show(1, 1, f"Saved {delivered.name}. Press R to see it in the lists.")
        is_recounted = captions.counted_by().recipe.limit.counter != job.checkpoint.tokenizer
        recounted = [_RECOUNTED] if is_recounted else []
        report = [job.describe_length(), *recounted, *account.describe_best(), *account.progress.notes]
        return showing(
            (run.latest_state(), str(delivered), *_pictures(account)),
            [_served(path) for paths in list(account.samples().values())[-1:] for path in paths],
            text="\n".join([*report, *job.check.describe(most=2)]),
        )


def _only_showing(lines: list[str]) -> dict[str, Any]:
    """The nodes behind it do not run."""
    return showing(tuple(ExecutionBlocker(None) for _ in TrainStep.RETURN_TYPES), text="\n".join(lines))


def _train(run: Run, meter: Meter) -> None:
    free_gpu()
    with Worker(run) as worker:
        shown = None
        for progress in worker.follow():
            picture = None
            if (latest := max(progress.samples, default=None)) and latest != shown and run.sample_at(*latest).exists():
                picture = load_pixels(str(run.sample_at(*latest)))
                shown = latest
            meter.show(progress.done, progress.total, progress.describe(), picture)
    if not run.has_result():
        raise model_management.InterruptProcessingException


def _models_folder(job: Job) -> Path:
    kind = "loras"
    if job.settings.trains_base:
        kind = "checkpoints" if family_of(job.checkpoint).is_whole else "diffusion_models"
    # diffusion_models is listed first under its old name.
    return min(map(Path, folder_paths.get_folder_paths(kind)), key=lambda folder: folder.name == "unet")


def _pictures(account: Account) -> tuple[Any, Any]:
    """The loss chart and the samples. Without samples, the nodes that take them do not run."""
    paths = list(chain(*account.samples().values()))[-_MOST_SAMPLES:]
    samples = to_tensor(load_pixels(str(path)) for path in paths) if paths else ExecutionBlocker(None)
    return to_tensor([loss_chart(account.chain()).picture()]), samples


def _served(path: Path) -> dict[str, str]:
    subfolder = path.parent.relative_to(folder_paths.get_output_directory()).as_posix()
    return {"filename": path.name, "subfolder": subfolder, "type": "output"}
