"""Nodes that add steps to the captions' recipe. No strings flow between them: one would freeze an order."""

from typing import Any

from ..engine.captions.draw import describe
from ..engine.captions.dropout import CaptionDropout, TagDropout
from ..engine.captions.limit import TokenTruncate as Truncate
from ..engine.captions.recipe import CaptionStep
from ..engine.captions.rules import TagRules
from ..engine.captions.shuffle import Shuffle
from ..engine.captions.variants import Variants
from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.checks.rules import preview_warnings
from ..engine.settings import schema
from .inputs import CAPTIONS, CAPTIONS_INPUT, Inputs, Node, chosen, widgets

_PREVIEW_IMAGES = 4
_PREVIEW_EPOCHS = 3


class CaptionNode(Node):
    RETURN_TYPES = (CAPTIONS, "STRING")
    RETURN_NAMES = ("captions", "preview")
    OUTPUT_TOOLTIPS = ("The images, and how their captions are drawn.", "The first images' captions in three epochs.")

    @staticmethod
    def outputs(captions: CaptionSet, *steps: CaptionStep) -> tuple[CaptionSet, str]:
        for step in steps:
            captions = captions.then(step)
        first = captions.only(captions.dataset.examples[:_PREVIEW_IMAGES]).counted_by()
        return captions, "\n".join(
            [*map(str, preview_warnings(captions)[:20]), *describe(first.preview(0, _PREVIEW_EPOCHS))]
        )


class ShuffleTags(CaptionNode):
    DESCRIPTION = "Puts each caption's tags in a new random order in every epoch. The main prompt stays first."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": CAPTIONS_INPUT | widgets("keep_tags")}

    def run(self, captions: CaptionSet, keep_tags: int) -> tuple[CaptionSet, str]:
        return self.outputs(captions, Shuffle(shuffle_tags=True, keep_tags=keep_tags, weighted_shuffle=False))


class WeightedShuffle(CaptionNode):
    DESCRIPTION = "Orders tags anew in every epoch. The higher a tag's weight in its YAML file, the earlier it comes."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": CAPTIONS_INPUT}

    def run(self, captions: CaptionSet) -> tuple[CaptionSet, str]:
        return self.outputs(captions, Shuffle(shuffle_tags=True, weighted_shuffle=True))


class StepNode(CaptionNode):
    """A node whose widgets are the settings of one step."""

    STEP: Any

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        # Optional, so that a setting that is added later leaves saved API workflows valid.
        return {"required": CAPTIONS_INPUT, "optional": widgets(*schema(cls.STEP))}

    def run(self, captions: CaptionSet, **values: Any) -> tuple[CaptionSet, str]:
        return self.outputs(captions, self.STEP(**chosen(values)))


class TokenTruncate(StepNode):
    DESCRIPTION = (
        "Cuts each shuffled caption to a token limit, 75 for SD unless you set one. Wire it after the shuffles."
    )
    STEP = Truncate

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        inputs = super().INPUT_TYPES()
        tooltip = "SD takes up to 75, or 150, 225 or 300. 0 stands for 75, or for all that a newer model reads."
        inputs["optional"]["max_tokens"][1]["tooltip"] = tooltip
        return inputs


class CaptionVariantsNode(StepNode):
    DESCRIPTION = "Draws one line of each caption file, or one choice of each {a|b}, before any other step."
    STEP = Variants


class TagRulesNode(StepNode):
    DESCRIPTION = "Puts a trigger first, and removes, renames or re-weights tags. Wire it before the shuffles."
    STEP = TagRules


class TagDropoutNode(StepNode):
    DESCRIPTION = "Leaves out tags by chance, so that the model does not need all of them."
    STEP = TagDropout


class CaptionDropoutNode(StepNode):
    DESCRIPTION = "Trains some draws with an empty caption."
    STEP = CaptionDropout
