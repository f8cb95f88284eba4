"""The node that reads another trainer's recipe."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from comfy_execution.graph import ExecutionBlocker

from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.formats.reading import dataset_stamp
from ..engine.errors import TagloomError
from ..engine.files import typed_path
from ..engine.settings import DatasetSettings, TrainSettings, schema
from ..engine.settings.tokenizers import DEFAULT_TOKENIZER
from .display import showing
from .inputs import CAPTIONS, TRAIN_SETTINGS, Inputs, Node, input_path, widget, widgets
from .wiring import EXPECTED

if TYPE_CHECKING:
    from ..engine.importers.translation import Imported

_FILE_HELP = "The path of another trainer's recipe, of Tagloom's YAML, or of a trained LoRA."


class LoadRecipe(Node):
    DESCRIPTION = "Reads a recipe of kohya, OneTrainer, ai-toolkit and others. Wire both outputs to Train Step."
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
        values = _read(file, folder).values()
        if not values.get("data"):
            return repr(values)
        return repr(values) + dataset_stamp(DatasetSettings.pick(values))

    def run(
        self, file: str, folder: str = "", accept_recipe: bool = False, expected_tokenizer: str = DEFAULT_TOKENIZER
    ) -> dict[str, Any]:
        imported = _read(file, folder)
        values = dict(imported.values())
        if accept_recipe:
            values["accept_recipe"] = True
        try:
            captions = replace(CaptionSet.from_settings(values).accepted(), expected_tokenizer=expected_tokenizer)
        except TagloomError as error:  # the settings can serve with other captions
            captions = ExecutionBlocker(f"{error} Set Load Recipe's folder.")
        settings = {name: value for name, value in values.items() if name in schema(TrainSettings)}
        return showing((captions, settings), text="\n".join([imported.verdict(), "", *imported.describe()[:-2]]))


def _read(file: str, folder: str) -> "Imported":
    from ..engine.importers.reading import read_recipe

    data = input_path(folder) if folder.strip() else None
    return read_recipe(typed_path(input_path(file)), data=data)
