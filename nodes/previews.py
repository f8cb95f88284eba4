"""Nodes that show what the model will be taught. They load no model."""

from typing import Any

from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.images.loading import load_pixels
from ..engine.errors import TagloomError
from .display import showing
from .images import to_tensor
from .inputs import CAPTIONS_INPUT, Inputs, Node, number


class PreviewCaptions(Node):
    DESCRIPTION = "Shows one image, and its caption in several epochs exactly as training will use it."
    RETURN_TYPES = ("STRING", "IMAGE")
    RETURN_NAMES = ("text", "image")
    OUTPUT_TOOLTIPS = ("The captions, one epoch a line.", "The image, upright and uncropped.")
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        choices = {
            "image_number": number(1, 1, 2**31, "Which image, in the order of their names."),
            "name_contains": ("STRING", {"default": "", "tooltip": "Count only images with this in their name."}),
            "first_epoch": number(0, 0, 2**31, "Epochs count from 0."),
            "epochs": number(4, 1, 50, "How many epochs to show."),
        }
        return {"required": CAPTIONS_INPUT | choices}

    def run(
        self, captions: CaptionSet, image_number: int, name_contains: str, first_epoch: int, epochs: int
    ) -> dict[str, Any]:
        from ..engine.dataset.views import LEGEND, data_url, show_draw, thumbnail

        captions = captions.counted_by()
        examples = captions.dataset.examples
        sought = name_contains.strip().lower()
        rows = [row for row, example in enumerate(examples) if sought in example.name.lower()]
        if not rows:
            raise TagloomError(f"No image has '{name_contains}' in its name", "Change or clear name_contains.")
        place = min(image_number, len(rows))
        row = rows[place - 1]
        example = examples[row]
        draws = [show_draw(captions, row, epoch) for epoch in range(first_epoch, first_epoch + min(epochs, 50))]
        text = "\n".join(draw.caption for draw in draws)
        image = to_tensor([load_pixels(example.path)])
        return showing(
            (text, image),
            picture=data_url(thumbnail(example.path, 256)),
            text=f"{example.name} ({place} of {len(rows)})",
            legend=LEGEND,
            draws=[draw._asdict() for draw in draws],
        )


class TagExposure(Node):
    DESCRIPTION = "Charts how often each tag reaches the model, rarest first, and says what would help."
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The report, with every tag.",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        choices = {
            "epochs": number(10, 1, 1000, "How many epochs to count."),
            "tags_shown": number(30, 1, 1000, "How many of the rarest tags to chart."),
        }
        return {"required": CAPTIONS_INPUT | choices}

    def run(self, captions: CaptionSet, epochs: int, tags_shown: int) -> dict[str, Any]:
        from ..engine.dataset.exposure import RARELY, describe_exposure, exposure_verdict, measure_exposure

        exposure = measure_exposure(captions.counted_by(), 0, epochs)
        text = "\n".join(describe_exposure(exposure))
        bars = [tag._asdict() | {"rare": tag.seen < RARELY} for tag in exposure.tags[:tags_shown]]
        return showing((text,), text="\n".join(exposure_verdict(exposure)), bars=bars)
