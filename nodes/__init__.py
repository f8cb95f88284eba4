"""The ComfyUI nodes. Saved workflows hold these IDs, and each node's widget values by position: only append."""

from . import captions, training

_NODES = {
    "Load Captions": captions.LoadCaptions,
    "Shuffle Tags": captions.ShuffleTags,
    "Weighted Shuffle": captions.WeightedShuffle,
    "Token Truncate": captions.TokenTruncate,
    "Caption Variants": captions.CaptionVariantsNode,
    "Tag Rules": captions.TagRulesNode,
    "Tag Dropout": captions.TagDropoutNode,
    "Caption Dropout": captions.CaptionDropoutNode,
    "Train Step": training.TrainStep,
    "Train Settings": training.TrainSettingsNode,
}
NODE_DISPLAY_NAME_MAPPINGS = {"Tagloom" + name.replace(" ", ""): name for name in _NODES}
NODE_CLASS_MAPPINGS = {node_id: _NODES[name] for node_id, name in NODE_DISPLAY_NAME_MAPPINGS.items()}
