"""From the widgets' values to datasets, checks and jobs. What is slow to make is kept until the next Load."""

import threading
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.check import Check
from ..engine.dataset.dataset import Dataset
from ..engine.dataset.survey import Counter, Memory
from ..engine.demo import dataset as demo
from ..engine.errors import TagloomError
from ..engine.files import publishing, safe_name, typed_path
from ..engine.models.finder import peek_checkpoint
from ..engine.processes import run_apart
from ..engine.runs.run import Run
from ..engine.runs.setup import create_named_run, plan_job
from ..engine.settings import SETTINGS, TrainSettings, schema
from ..engine.settings.presets import complete, with_samples
from .host import Host

Values = Mapping[str, Any]


class Library:
    def __init__(self, host: Host) -> None:
        self.host, self._read = host, lru_cache(maxsize=2)(host.read_dataset)
        self._pictures: dict[bool, Memory] = {}
        self._checked: tuple[Dataset, object, Check] | None = None
        self._checking = threading.Lock()

    def forget(self, pictures: bool) -> None:
        self._read.cache_clear()
        self._checked = None
        if pictures:
            self._pictures = {}

    def captions(self, values: Values) -> CaptionSet:
        if not str(values.get("data", "")).strip():
            raise TagloomError("No dataset is loaded", "Type the path of your image folder above, and press Load.")
        return CaptionSet.from_settings(values, self._read)

    def settings(self, values: Values) -> TrainSettings:
        """With paths for the host's names. The demo's settings stay out of the widgets, where they would linger."""
        model = self.host.checkpoints().get(choice := str(values.get("model", "")).strip(), choice)
        for path in filter(None, (model, str(values.get("initial_lora", "")).strip())):
            self.host.check_model(path)
        if model == str(self.host.demo_model):
            own = schema(TrainSettings).keys() & values.keys()
            changed = {
                name: values[name] for name in own if SETTINGS[name].parse(values[name]) != SETTINGS[name].default
            }
            lengths = {"steps": None} if "epochs" in changed else {}
            values = demo.SETTINGS | {"save_every": 50} | lengths | changed
        return with_samples(TrainSettings.pick({**values, "model": model}))

    def completed(self, values: Values) -> TrainSettings:
        """As for SD 1.5 while the checkpoint is not known."""
        checkpoint = peek_checkpoint((settings := self.settings(values)).model)
        return complete(settings, *((checkpoint.family, checkpoint.resolution) if checkpoint else ("sd15", 512)))

    def check(self, values: Values) -> Check:
        """The first one after a Load opens every image."""
        captions, settings = self.captions(values), self.completed(values)
        key = (captions.recipe, settings.resolution, settings.batch_size, settings.accumulation, settings.masked_loss)
        with self._checking:  # a second page waits for the first one's result
            if not (checked := self._checked) or checked[0] is not captions.dataset or checked[1] != key:
                memory = self._pictures.setdefault(settings.masked_loss, {})
                checked = self._checked = captions.dataset, key, Check.of(captions, settings, memory=memory)
        return checked[2]

    @property
    def has_checked(self) -> bool:
        return bool(self._checked)

    def create_run(self, values: Values, counter: Counter) -> tuple[Run, str]:
        """From the files as they are now. Returns the check's report too."""
        name, settings = safe_name(values.get("name", "")), self.settings(values)
        self.forget(pictures=False)
        job = plan_job(self.captions(values), settings, counter=counter)
        return create_named_run(self.host.runs, name, job), "\n".join(job.check.describe(most=3))

    def exported(self, values: Values) -> dict[str, Any]:
        """For the command line, which knows no host and may start in another folder."""
        paths = {name: typed_path(values[name]) for name in ("data", "regularisation_data") if values.get(name)}
        return {**values, **paths, **asdict(self.settings(values))}

    def write_demo(self) -> None:
        host = self.host
        if not host.demo_data.exists():
            with publishing(host.demo_data) as scratch:
                demo.write_dataset(scratch)
        if not host.demo_model.exists():
            with publishing(host.demo_model) as scratch:
                run_apart("demo-model", scratch, "sd15")
