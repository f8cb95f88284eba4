"""The spec of a transformer that reads inner states of Qwen3, and that has a distilled twin."""

import re
from dataclasses import replace
from pathlib import Path

from ...errors import TagloomError
from ...settings import TrainSettings
from ..checkpoint import Checkpoint, read_json
from ..parts.qwen import flat_qwen_config
from .spec import FlowSpec


class QwenFlowSpec(FlowSpec):
    tokenizer = "qwen"
    distilled_names = "turbo"  # a pattern
    base_model: str  # to train on in its place

    def describe_folder(self, path: Path, name: str) -> Checkpoint:
        checkpoint = super().describe_folder(path, name)
        if encoder := checkpoint.configs.get("text_encoder"):
            return replace(checkpoint, configs=checkpoint.configs | {"text_encoder": flat_qwen_config(encoder)})
        return checkpoint

    def refuse_distilled(self, name: str, path: Path) -> None:
        index = path / "model_index.json"
        is_named_so = re.search(self.distilled_names, name, re.I) and not re.search("base|raw|de.?turbo", name, re.I)
        is_marked = None
        if index.is_file():
            is_marked = read_json(index).get("is_distilled")
        if is_marked or (is_marked is None and is_named_so):
            cause = f"{name} is distilled, and training would spoil its few-step pictures"
            remedy = f"Train on {self.base_model}, and use the LoRA with either."
            raise TagloomError(
                cause, remedy if is_marked else f"{remedy} If it is not distilled, put 'base' in its name."
            )

    def check_settings(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.refuse_distilled(checkpoint.name, Path(checkpoint.path))
        super().check_settings(checkpoint, settings)
