"""Pick a checkpoint, press Train, and watch."""

from collections.abc import Mapping
from typing import Any

import gradio as gr
import numpy as np

from ..engine.settings import SETTINGS
from .host import Host
from .training import Training
from .widgets import Form, message

_CHART_POINTS = 100


class TrainPanel:
    def __init__(self, host: Host, form: Form) -> None:
        self._host, self._form, self._training = host, form, Training()
        with gr.Row():
            with gr.Column(scale=1):
                model = {"label": "Checkpoint", "info": SETTINGS["model"].help, "elem_id": "tagloom-model"}
                if checkpoints := host.checkpoints():
                    form.add("model", gr.Dropdown(checkpoints, value=checkpoints[0], allow_custom_value=True, **model))
                else:
                    form.add("model", gr.Textbox(max_lines=1, **model))
                name = {"label": "Name", "info": "Of the trained file. No file is replaced.", "elem_id": "tagloom-name"}
                form.add("name", gr.Textbox("my_model", max_lines=1, **name))
                form.settings("mode", "steps")
            with gr.Column(scale=2):
                with gr.Row():
                    train = gr.Button("Train", variant="primary", elem_id="tagloom-train")
                    stop = gr.Button("Stop and save", elem_id="tagloom-stop")
                    resume = gr.Button("Resume", elem_id="tagloom-resume")
                # A callable value with `every` is the one way of polling that Gradio 3 to 6 share.
                pulse = gr.Textbox(self._status, every=1, visible=False)
                pulse.do_not_save_to_config = True
                status = gr.HTML(self._status(), elem_id="tagloom-status")
        with gr.Accordion("More settings", open=False):
            for row in (
                ("epochs", "batch_size", "resolution", "learning_rate"),
                ("rank", "alpha", "clip_skip", "train_text_encoder"),
                ("warmup_steps", "weight_decay", "max_grad_norm", "gradient_checkpointing"),
                ("prediction", "device", "precision"),
                ("save_every", "keep_states", "log_captions"),
            ):
                with gr.Row():
                    form.settings(*row)
        pulse.change(self._status, None, status, show_progress="hidden")
        train.click(self._train, form.inputs(), status, show_progress="hidden")
        resume.click(lambda: self._start(None), None, status, show_progress="hidden")
        stop.click(self._stop, None, status, show_progress="hidden")

    def _train(self, sent: Mapping[Any, Any]) -> str:
        return self._start(self._form.values(sent))

    def _start(self, values: Mapping[str, Any] | None) -> str:
        if not self._training.start(self._host, values):
            gr.Warning("A run is training already. Stop it first.")
        return self._status()

    def _stop(self) -> str:
        self._training.stop()
        return self._status()

    def _status(self) -> str:
        training = self._training
        if not (progress := training.progress):
            return message("Nothing is training.")
        if progress.status == "failed":
            return message(progress.describe(), "error")
        lines = [
            progress.describe(),
            "Saving and stopping…" * training.stopping,
            training.outcome,
            *progress.notes,
        ]
        share = 100 * progress.done / max(progress.total, 1)
        bar = f'<div class="tagloom-bar"><div style="width:{share:.1f}%"></div></div>'
        chart = _chart([loss for _, loss in progress.losses])
        return bar + "".join(message(line) for line in lines if line) + chart + message(training.report)


def _chart(losses: list[float]) -> str:
    if len(losses) < 10:
        return ""
    means = np.array([part.mean() for part in np.array_split(np.array(losses), min(_CHART_POINTS, len(losses) // 5))])
    heights = 95 - 90 * (means - means.min()) / (np.ptp(means) or 1)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(np.linspace(0, 400, len(means)), heights, strict=True))
    return (
        f'<svg class="tagloom-chart" viewBox="0 0 400 100" preserveAspectRatio="none">'
        f'<polyline points="{points}"/></svg>'
        f"<small>Loss over {len(losses)} steps, between {means.min():.3f} and {means.max():.3f}</small>"
    )
