"""Every setting once. Flags, config files, node inputs, tab widgets and docs/settings.md derive from here."""

from .captions import CAPTION_GROUPS, DatasetSettings
from .definition import Setting, schema
from .training import TrainSettings

__all__ = ["CAPTION_GROUPS", "SETTINGS", "DatasetSettings", "Setting", "TrainSettings", "schema"]

SETTINGS = schema(*CAPTION_GROUPS, TrainSettings)
