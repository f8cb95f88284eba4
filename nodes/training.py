"""The node that trains, and the one that holds its less common settings."""

import logging
from pathlib import Path
from typing import Any

import folder_paths
from comfy import model_management
from comfy.utils import ProgressBar
from server import PromptServer

from ..engine.dataset.caption_set import CaptionSet
from ..engine.files import safe_name
from ..engine.runs.delivery import deliver
from ..engine.runs.run import State
from ..engine.runs.setup import create_named_run, plan_job
from ..engine.runs.worker import Worker
from ..engine.settings import DEFAULT_STEPS, TrainSettings
from .inputs import CAPTIONS_INPUT, STATE, TRAIN_SETTINGS, Inputs, Node, chosen, widget, widgets


class TrainSettingsNode(Node):
    DESCRIPTION = "Optional settings for Train Step."
    RETURN_TYPES = (TRAIN_SETTINGS,)
    RETURN_NAMES = ("settings",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        names = (
            "resolution batch_size learning_rate rank alpha train_text_encoder clip_skip prediction warmup_steps "
            "weight_decay max_grad_norm gradient_checkpointing device precision save_every keep_states log_captions"
        )
        return {"required": {}, "optional": widgets(*names.split())}

    def run(self, **values: Any) -> tuple[dict[str, Any]]:
        return (chosen(values),)


class TrainStep(Node):
    DESCRIPTION = "Trains on the captions, and puts the result in your LoRA or checkpoint list. It replaces no file."
    RETURN_TYPES = (STATE, "STRING")
    RETURN_NAMES = ("state", "file")
    OUTPUT_TOOLTIPS = ("Wire it into another Train Step to train on.", "The path of the trained model.")
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {
            "required": CAPTIONS_INPUT
            | {
                "checkpoint": (folder_paths.get_filename_list("checkpoints"), {"tooltip": "The model to start from."}),
                "mode": widget("mode"),
                "steps": widget("steps", default=DEFAULT_STEPS, tooltip="How many steps this node trains."),
                "name": ("STRING", {"default": "tagloom", "tooltip": "The name of the trained file."}),
            },
            "optional": {
                "settings": (TRAIN_SETTINGS, {"tooltip": "From Train Settings."}),
                "state": (STATE, {"tooltip": "An earlier Train Step's state, to go on from."}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},  # type: ignore[dict-item]
        }

    def run(
        self,
        captions: CaptionSet,
        checkpoint: str,
        mode: str,
        steps: int,
        name: str,
        settings: dict[str, Any] | None = None,
        state: State | None = None,
        node_id: str | None = None,
    ) -> tuple[State | None, str]:
        name, display = safe_name(name), _Display(node_id)
        model = folder_paths.get_full_path_or_raise("checkpoints", checkpoint)
        if settings is None and state:
            settings = state.run.header()["settings"]
        wanted = TrainSettings.pick((settings or {}) | {"model": model, "mode": mode, "steps": steps})
        job = plan_job(captions, wanted, state, lambda done, total: display.show(done, total, "Checking images"))
        logging.info("Tagloom: %s", "\n".join(job.check.describe(most=3)))
        run = create_named_run(Path(folder_paths.get_output_directory(), "tagloom"), name, job, reuse=True)
        if not run.result.exists():
            model_management.unload_all_models()
            model_management.soft_empty_cache()
            with Worker(run) as worker:
                for progress in worker.follow():
                    display.show(progress.done, progress.total, progress.describe())
            if not run.result.exists():
                raise model_management.InterruptProcessingException
        models = folder_paths.get_folder_paths("loras" if wanted.mode == "lora" else "checkpoints")[0]
        delivered = deliver(run.result, Path(models), name)
        display.show(1, 1, f"Saved {delivered.name}. Press R to see it in the lists.")
        return run.latest_state(), str(delivered)


class _Display:
    """The node's progress bar and its line of text. Showing raises once the user has cancelled."""

    def __init__(self, node_id: str | None) -> None:
        self._node_id, self._bar, self._text = node_id, ProgressBar(1), ""

    def show(self, done: int, total: int, text: str) -> None:
        model_management.throw_exception_if_processing_interrupted()
        self._bar.update_absolute(done, max(total, 1))
        if text != self._text:
            self._text = text
            PromptServer.instance.send_progress_text(text, self._node_id)
