"""The ComfyUI nodes. Saved workflows hold these IDs, and each node's widget values by position: only append."""

from .captions import LoadCaptions, ShuffleTags, TokenTruncate, WeightedShuffle
from .training import TrainSettingsNode, TrainStep

_NODES = {
    "Load Captions": LoadCaptions,
    "Shuffle Tags": ShuffleTags,
    "Weighted Shuffle": WeightedShuffle,
    "Token Truncate": TokenTruncate,
    "Train Step": TrainStep,
    "Train Settings": TrainSettingsNode,
}
NODE_DISPLAY_NAME_MAPPINGS = {"Tagloom" + name.replace(" ", ""): name for name in _NODES}
NODE_CLASS_MAPPINGS = {node_id: _NODES[name] for node_id, name in NODE_DISPLAY_NAME_MAPPINGS.items()}
