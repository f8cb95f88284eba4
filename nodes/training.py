"""The node that trains."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import folder_paths
from comfy_execution.graph import ExecutionBlocker

from ..engine.dataset.caption_set import CaptionSet
from ..engine.files import safe_name
from ..engine.runs.state import State
from ..engine.settings import TrainSettings
from ..engine.settings.config import overlaid
from ..engine.settings.presets import with_samples
from ..engine.settings.training_groups import DEFAULT_STEPS
from .caching import count_losses, rely_on
from .display import Meter, showing
from .inputs import CAPTIONS_INPUT, NODE_ID, STATE, TRAIN_SETTINGS, Inputs, Node, widget
from .wiring import MODEL_FOLDERS, checkpoint_path, models_folder, part_paths

_RECOUNTED = "This model counts other tokens than the previews. Give it a Token Truncate with the tokenizer {}."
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
                "after": ("IMAGE", {"tooltip": "It trains only once this picture is made. The picture is not used."}),
            },
            "hidden": NODE_ID,
        }

    @classmethod
    def IS_CHANGED(cls, node_id: str | None = None, **_: Any) -> int:
        return count_losses(node_id)

    def run(
        self,
        captions: CaptionSet,
        checkpoint: str,
        name: str,
        settings: dict[str, Any] | None = None,
        state: State | None = None,
        action: str = "train",
        after: Any = None,
        node_id: str | None = None,
        **values: Any,
    ) -> dict[str, Any]:
        from ..engine.model_files.matching import with_matching_parts
        from ..engine.runs.account import Account
        from ..engine.runs.advice import describe_plan, diagnose
        from ..engine.runs.delivery import deliver
        from ..engine.runs.reusing import run_for
        from ..engine.runs.run import Run
        from ..engine.runs.setup import plan_job
        from .run_views import course_view, follow_training, output_pictures

        meter = Meter(node_id)
        if action == "doctor":
            return _only_showing(diagnose(meter.on_the_gpu))
        name = safe_name(name)
        own = {key: value for key, value in values.items() if value not in (0, "auto", "none")}
        earlier = {}
        if state:
            earlier = asdict(Run.of(state).settings()) | _NOT_HANDED_ON
        wanted = with_samples(
            TrainSettings.pick(overlaid(earlier, settings or {}, own, {"model": checkpoint_path(checkpoint)}))
        )
        passed_over: list[str] = []
        job = plan_job(captions, with_matching_parts(wanted, part_paths(), passed_over.append), state, meter.checking)
        if action == "plan":
            return _only_showing([*describe_plan(job, watch=meter.on_the_gpu), *passed_over])
        run = run_for(Path(folder_paths.get_output_directory(), "tagloom"), name, job)
        if Account.read(run).has_work and run.header()["last_step"] == job.last_step:
            follow_training(run, meter)
        step = job.last_step  # the run may have been trained on since
        delivered = deliver(run.save_of(step), models_folder(run), name)
        rely_on(node_id, delivered, run.save_of(step), run.state_at(step).folder)
        account = Account.read(run)
        is_recounted = captions.counted_by().recipe.limit.counter != job.checkpoint.tokenizer
        recounted = [_RECOUNTED.format(job.checkpoint.tokenizer)] if is_recounted else []
        notes = [job.describe_length(), *recounted, *account.describe_best(), *account.progress.notes]
        return showing(
            (run.state_at(step), str(delivered), *output_pictures(account, step, _MOST_SAMPLES)),
            text=f"Saved {delivered.name}, step {step} of the run {run.folder.name}. Press R to see it in the lists.",
            notes="\n".join([*notes, *passed_over, *job.check.describe(most=2)]),
            **course_view(account, step),
        )


def _only_showing(lines: list[str]) -> dict[str, Any]:
    """The nodes behind it do not run."""
    return showing(tuple(ExecutionBlocker(None) for _ in TrainStep.RETURN_TYPES), text="\n".join(lines))
