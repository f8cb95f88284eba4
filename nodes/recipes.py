"""The node that reads another trainer's recipe."""

from dataclasses import replace
from typing import Any

from comfy_execution.graph import ExecutionBlocker

from ..engine.configs.reading import read_recipe
from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.formats.reading import dataset_stamp
from ..engine.errors import TagloomError
from ..engine.files import typed_path
from ..engine.settings import DatasetSettings, TrainSettings, schema
from ..engine.settings.tokenizers import DEFAULT_TOKENIZER
from .display import showing
from .inputs import CAPTIONS, TRAIN_SETTINGS, Inputs, Node, input_path, widget, widgets
from .wiring import EXPECTED

_FILE_HELP = "The path of a recipe of kohya, OneTrainer or ai-toolkit, of Tagloom's YAML, or of a trained LoRA."


class LoadRecipe(Node):
    DESCRIPTION = "Reads a recipe of kohya, OneTrainer or ai-toolkit. Wire both outputs to Train Step."
    RETURN_TYPES = (CAPTIONS, TRAIN_SETTINGS)
    RETURN_NAMES = ("captions", "settings")
    OUTPUT_TOOLTIPS = ("The images, with the recipe's shuffle, dropout and token limit.", "For Train Step.")
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        file: Inputs = {"file": ("STRING", {"default": "", "tooltip": _FILE_HELP})}
        folder = {"folder": widget("data", tooltip="Your images, in place of those that the recipe names.")}
        return {"required": file, "optional": folder | widgets("accept_recipe"), "hidden": EXPECTED}

    @classmethod
    def IS_CHANGED(cls, file: str, folder: str = "", **_: Any) -> str:
        values = _with_folder(read_recipe(typed_path(input_path(file))).values(), folder)
        return repr(values) + (dataset_stamp(DatasetSettings.pick(values)) if values.get("data") else "")

    def run(
        self, file: str, folder: str = "", accept_recipe: bool = False, expected_tokenizer: str = DEFAULT_TOKENIZER
    ) -> dict[str, Any]:
        imported = read_recipe(typed_path(input_path(file)))
        values = _with_folder(imported.values(), folder)
        if accept_recipe:
            values["accept_recipe"] = True
        try:
            captions = replace(CaptionSet.from_settings(values).accepted(), expected_tokenizer=expected_tokenizer)
        except TagloomError as error:  # the settings can serve with other captions
            captions = ExecutionBlocker(f"{error} Set Load Recipe's folder.")
        settings = {name: value for name, value in values.items() if name in schema(TrainSettings)}
        return showing((captions, settings), text="\n".join([imported.verdict(), "", *imported.describe()[:-2]]))


def _with_folder(values: dict[str, Any], folder: str) -> dict[str, Any]:
    return values | {"data": input_path(folder)} if folder.strip() else dict(values)
