"""The node that writes captions with a tagger."""

from typing import Any

from ..engine.dataset.formats.reading import dataset_stamp, read_dataset
from ..engine.settings import DatasetSettings, schema
from ..engine.settings.editing import TaggerSettings
from .display import Meter, showing
from .inputs import NODE_ID, Inputs, Node, input_path, widget, widget_of


class TagImages(Node):
    DESCRIPTION = "Writes a caption file beside each image that has none, with a WD tagger."
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("folder",)
    OUTPUT_TOOLTIPS = ("For Load Captions, which then waits for the tags.",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        optional = {name: widget_of(setting) for name, setting in schema(TaggerSettings).items()}
        return {"required": {"folder": widget("data", tooltip="Your images.")}, "optional": optional, "hidden": NODE_ID}

    @classmethod
    def IS_CHANGED(cls, folder: str, **_: Any) -> str:
        return dataset_stamp(DatasetSettings(input_path(folder)))

    def run(self, folder: str, node_id: str | None = None, **values: Any) -> dict[str, Any]:
        from ..engine.tagging.tagging import tag_images

        dataset = read_dataset(DatasetSettings(input_path(folder)))
        return showing((folder,), text=tag_images(dataset, TaggerSettings(**values), Meter(node_id).on_the_gpu))
