"""The node that trains."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import folder_paths
from comfy import model_management
from comfy_execution.graph import ExecutionBlocker

from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.images import load_pixels
from ..engine.files import safe_name
from ..engine.runs.charts import loss_chart
from ..engine.runs.delivery import deliver
from ..engine.runs.history import History
from ..engine.runs.run import Run, State
from ..engine.runs.setup import create_named_run, plan_job
from ..engine.runs.worker import Worker
from ..engine.settings import TrainSettings
from ..engine.settings.presets import with_samples
from ..engine.settings.training import DEFAULT_STEPS
from .display import Meter, showing
from .images import to_tensor
from .inputs import CAPTIONS_INPUT, NODE_ID, STATE, TRAIN_SETTINGS, Inputs, Node, widget

_RECOUNTED = "This model counts T5 tokens. For previews that do so too, set tokenizer to t5 in Token Truncate."
_MOST_SAMPLES, _MODELS = 32, ("checkpoints", "diffusion_models")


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
                    list(dict.fromkeys(chain(*map(folder_paths.get_filename_list, _MODELS)))),
                    {"tooltip": "The model to start from."},
                ),
                "mode": widget("mode", default="lora", tooltip="Train a small LoRA, or fine-tune the full model."),
                "steps": widget("steps", default=DEFAULT_STEPS, tooltip="How many steps this node trains."),
                "name": ("STRING", {"default": "tagloom", "tooltip": "The name of the trained file."}),
            },
            "optional": {
                "settings": (TRAIN_SETTINGS, {"tooltip": "From the settings nodes."}),
                "state": (STATE, {"tooltip": "An earlier Train Step's state, to go on from."}),
                "preset": widget("preset"),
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
        node_id: str | None = None,
        **values: Any,
    ) -> dict[str, Any]:
        name, meter, output = safe_name(name), Meter(node_id), Path(folder_paths.get_output_directory())
        values["model"] = folder_paths.get_full_path(_MODELS[0], checkpoint) or folder_paths.get_full_path_or_raise(
            _MODELS[1], checkpoint
        )
        earlier = asdict(state.run.settings()) if state else {}
        wanted = with_samples(TrainSettings.pick(earlier | (settings or {}) | values))
        job = plan_job(captions, wanted, state, meter.checking)
        run = create_named_run(output / "tagloom", name, job, reuse=True)
        if not run.result.exists():
            _train(run, meter)
        kind = "loras" if wanted.mode == "lora" else _MODELS[not job.checkpoint.is_whole]
        models = min(
            folder_paths.get_folder_paths(kind), key=lambda folder: Path(folder).name == "unet"
        )  # its old name
        recounted = captions.recipe.limit.counter != job.checkpoint.tokenizer
        delivered, history = deliver(run.result, Path(models), name), History.read(run)
        meter.show(1, 1, f"Saved {delivered.name}. Press R to see it in the lists.")
        rounds = list(history.samples().values()) or [[]]
        samples = [load_pixels(str(path)) for path in [path for paths in rounds for path in paths][-_MOST_SAMPLES:]]
        pictures = (
            to_tensor([loss_chart(history.chain()).picture()]),
            to_tensor(samples) if samples else ExecutionBlocker(None),
        )
        return showing(
            (run.latest_state(), str(delivered), *pictures),
            [
                {"filename": p.name, "subfolder": p.parent.relative_to(output).as_posix(), "type": "output"}
                for p in rounds[-1]
            ],
            text="\n".join(
                [
                    job.describe_length(),
                    *[_RECOUNTED] * recounted,
                    *history.describe_best(),
                    *history.progress.notes,
                    *job.check.describe(2),
                ]
            ),
        )


def _train(run: Run, meter: Meter) -> None:
    model_management.unload_all_models()
    model_management.soft_empty_cache()
    with Worker(run) as worker:
        shown = None
        for progress in worker.follow():
            latest = max(progress.samples, default=None)
            picture = (
                load_pixels(str(path))
                if latest and latest != shown and (path := run.sample_at(*latest)).exists()
                else None
            )
            meter.show(progress.done, progress.total, progress.describe(), picture)
            shown = latest
    if not run.result.exists():
        raise model_management.InterruptProcessingException
