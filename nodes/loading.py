"""Nodes that make a caption set."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths

from ..engine.captions.recipe import CaptionRecipe
from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.dataset import Dataset
from ..engine.dataset.formats.reading import dataset_stamp, read_dataset
from ..engine.dataset.pictures import captioned_pictures
from ..engine.settings import DatasetSettings, TrainSettings
from ..engine.settings.tokenizers import DEFAULT_TOKENIZER
from .captions import CaptionNode
from .display import Meter, showing
from .images import from_tensor
from .inputs import CAPTIONS, CAPTIONS_INPUT, NODE_ID, Inputs, input_path, widget, widgets
from .wiring import EXPECTED


class SourceNode(CaptionNode):
    OUTPUT_NODE = True  # it can be run alone, and the host shows its summary again when it is cached

    def checked(self, dataset: Dataset, seed: int, node_id: str | None, tokenizer: str) -> dict[str, Any]:
        from ..engine.dataset.checks.check import Check

        captions = CaptionSet(dataset, CaptionRecipe(seed), tokenizer)
        check = Check.of(captions.counted_by(), TrainSettings(), Meter(node_id).checking)
        if dataset.skip_bad_files:
            captions = replace(captions, dataset=check.captions.dataset)
        return showing(self.outputs(captions), text="\n".join(check.summary(most=2, sized=False)))


class LoadCaptions(SourceNode):
    DESCRIPTION = "Reads a folder of captioned images, a kohya dataset TOML, or a JSON, JSONL or CSV list."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        # An input called `seed` would change with every queue, and so train anew.
        required = {"folder": widget("data"), "shuffle_seed": widget("seed")}
        names = "skip_bad_files caption_encoding caption_separator regularisation_data regularisation_weight"
        optional = widgets(*names.split(), "keep_sentences", "caption_extension", "balance_folders", "repeats")
        return {"required": required, "optional": optional, "hidden": NODE_ID | EXPECTED}

    @classmethod
    def IS_CHANGED(cls, **values: Any) -> str:
        # A linked path is shown as None here. That raises, and so ComfyUI reads the dataset each time.
        if values.get("regularisation_data", "") is None:
            raise ValueError("regularisation_data is linked")
        return dataset_stamp(_dataset_settings(values["folder"], values))

    def run(
        self,
        folder: str,
        shuffle_seed: int,
        node_id: str | None = None,
        expected_tokenizer: str = DEFAULT_TOKENIZER,
        **values: Any,
    ) -> dict[str, Any]:
        dataset = read_dataset(_dataset_settings(folder, values)).accepted()
        return self.checked(dataset, shuffle_seed, node_id, expected_tokenizer)


def _dataset_settings(folder: str, values: dict[str, Any]) -> DatasetSettings:
    paths = {"data": input_path(folder), "regularisation_data": input_path(values.get("regularisation_data", ""))}
    return DatasetSettings.pick(values | paths)


class CaptionsFromImages(SourceNode):
    DESCRIPTION = "Makes captions of images and texts from other nodes, such as a tagger's."
    INPUT_IS_LIST = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        text = "One text for each image, one text with a line for each, or one line for all."
        required = {
            "images": ("IMAGE", {"tooltip": "A batch, or a list of images of any sizes."}),
            "texts": ("STRING", {"default": "", "multiline": True, "tooltip": text}),
            "shuffle_seed": widget("seed"),
        }
        return {"required": required, "optional": widgets("keep_sentences"), "hidden": NODE_ID | EXPECTED}

    def run(
        self,
        images: list[Any],
        texts: list[Any],
        shuffle_seed: list[int],
        node_id: Any = (None,),
        expected_tokenizer: Any = (DEFAULT_TOKENIZER,),
        keep_sentences: Any = (True,),
    ) -> dict[str, Any]:
        pictures = (from_tensor(image) for batch in images for image in batch)
        texts = [str(text) for given in texts for text in (given if isinstance(given, list) else [given])]
        folder = Path(folder_paths.get_output_directory(), "tagloom-images")
        dataset = captioned_pictures(folder, pictures, sum(map(len, images)), texts, keep_sentences[0])
        return self.checked(dataset, shuffle_seed[0], node_id[0], expected_tokenizer[0])


class JoinCaptions(CaptionNode):
    DESCRIPTION = "Makes one set of two. Wire it before the shuffles; each set may have its own Tag Rules."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": CAPTIONS_INPUT | {"more": (CAPTIONS, {"tooltip": "These get the first set's seed."})}}

    def run(self, captions: CaptionSet, more: CaptionSet) -> tuple[CaptionSet, str]:
        return self.outputs(captions.joined(more))
