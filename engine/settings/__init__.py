"""Every setting once. Flags, config files, node inputs, tab widgets and docs/settings.md derive from here."""

from .captions import CAPTION_GROUPS, RECIPE_GROUPS, DatasetSettings
from .definition import Setting, schema
from .training import TrainSettings
from .training_groups import TRAIN_GROUPS, ImportSettings

__all__ = ["CAPTION_GROUPS", "SECTIONS", "SETTINGS", "DatasetSettings", "Setting", "TrainSettings", "schema"]

SETTINGS = schema(*CAPTION_GROUPS, TrainSettings)
SECTIONS: dict[str, tuple[type, ...]] = {"Dataset": (DatasetSettings,), "Captions": RECIPE_GROUPS}
SECTIONS |= {title: (group,) for title, group in TRAIN_GROUPS.items()}
SECTIONS["Another trainer's recipe"] = (ImportSettings,)
