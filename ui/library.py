"""From the widgets' values to datasets, checks and jobs. What is slow to make is kept until the next Load."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np

from ..engine.captions.recipe import CaptionRecipe
from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.checks.check import Check
from ..engine.dataset.dataset import Dataset
from ..engine.dataset.plan import DEFAULT_RESOLUTION
from ..engine.dataset.resolution import with_dataset_resolution
from ..engine.dataset.search import PROBLEMS, with_problem
from ..engine.dataset.survey import Counter, Memory
from ..engine.demo import dataset as demo
from ..engine.errors import TagloomError
from ..engine.families.table import DEFAULT_FAMILY, family_of
from ..engine.files import publishing, safe_name, typed_path
from ..engine.jobs.running import run_job
from ..engine.model_files.finder import peek_checkpoint
from ..engine.model_files.matching import with_matching_parts
from ..engine.runs.job import TrainingJob
from ..engine.runs.run import Run
from ..engine.runs.setup import create_named_run, plan_job
from ..engine.settings import DatasetSettings, TrainSettings
from ..engine.settings.presets import with_samples
from ..engine.settings.training_groups import BucketSettings
from .browsing import Shelf
from .host import Host

Values = Mapping[str, Any]
PART_FILES = ("text_encoder_file", "clip_file", "vae_file")
MODEL_FILES = ("model", "initial_lora", *PART_FILES)


class Library:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._read = lru_cache(maxsize=2)(host.read_dataset)
        self._peek = lru_cache(maxsize=4)(peek_checkpoint)
        self._pictures: dict[bool, Memory] = {}
        self._checked: tuple[Dataset, object, Check] | None = None
        self._checking = threading.Lock()
        self._shelf: Shelf | None = None
        self.loads = 0
        self.revision = 0  # counts the writes to caption files

    def wrote(self) -> None:
        self.forget(pictures=False)
        self.revision += 1

    def shelf(self, values: Values) -> Shelf:
        if not str(values.get("data", "")).strip():
            raise TagloomError("No dataset is loaded", "Type the path of your image folder above, and press Load.")
        dataset = self._read(DatasetSettings.pick(values))
        if not (shelf := self._shelf) or shelf.dataset is not dataset:
            shelf = self._shelf = Shelf(dataset)
        return shelf

    def shown_rows(self, values: Values) -> list[int]:
        shelf = self.shelf(values)
        found = shelf.matching(values.get("find", ""), values.get("picked", []), values.get("subfolder", ""))
        if (kind := PROBLEMS.get(values.get("problem", ""))) is not None:
            found &= with_problem(shelf.examples, self.check(values), kind)
        return np.flatnonzero(found).tolist()

    def forget(self, pictures: bool) -> None:
        self._read.cache_clear()
        self._checked = None
        if pictures:
            self._pictures = {}
            self.loads = self.loads + 1
            self._peek.cache_clear()

    def captions(self, values: Values) -> CaptionSet:
        return self.counted(CaptionSet(self.shelf(values).dataset, CaptionRecipe.from_settings(values)), values)

    def counted(self, captions: CaptionSet, values: Values) -> CaptionSet:
        """With the chosen checkpoint's tokenizer. What is wrong with that choice is for the Train panel to say."""
        checkpoint = None
        with suppress(TagloomError):
            checkpoint = self._peek(self.model_paths(values)["model"])
        return captions.counted_by(checkpoint.tokenizer if checkpoint else None)

    def model_paths(self, values: Values) -> dict[str, str]:
        """For the names in the host's lists."""
        chosen = {name: str(values.get(name, "")).strip() for name in MODEL_FILES}
        listed = self.host.checkpoints()
        if any(map(chosen.get, PART_FILES)):
            listed = listed | self.host.part_files()
        paths = {name: listed.get(choice, choice) for name, choice in chosen.items()}
        for path in filter(None, paths.values()):
            self.host.check_model(path)
        return paths

    def settings(self, values: Values) -> TrainSettings:
        return with_samples(TrainSettings.pick({**values, **self.model_paths(values)}))

    def completed(self, values: Values) -> TrainSettings:
        """As for SD 1.5 while the checkpoint is not known."""
        settings = with_dataset_resolution(self.settings(values), self.shelf(values).dataset)
        if checkpoint := self._peek(settings.model):
            return family_of(checkpoint).complete(settings, checkpoint.resolution)
        return DEFAULT_FAMILY.complete(settings, DEFAULT_RESOLUTION)

    def check(self, values: Values) -> Check:
        """The first one after a Load opens every image."""
        captions = self.captions(values)
        settings = self.completed(values)
        key = (
            captions.recipe,
            settings.resolution,
            settings.global_batch,
            settings.accumulation,
            settings.masked_loss,
            BucketSettings.pick(vars(settings)),
        )
        with self._checking:  # a second page waits for the first one's result
            if not (checked := self._checked) or checked[0] is not captions.dataset or checked[1] != key:
                memory = self._pictures.setdefault(settings.masked_loss, {})
                checked = self._checked = captions.dataset, key, Check.of(captions, settings, memory=memory)
        return checked[2]

    @property
    def has_checked(self) -> bool:
        return bool(self._checked)

    def job(self, values: Values, counter: Counter | None = None) -> tuple[TrainingJob, list[str]]:
        """From the files as they are now. Returns what it has to say of the host's files too."""
        passed_over: list[str] = []
        settings = with_matching_parts(self.settings(values), self.host.part_files().values(), passed_over.append)
        self.forget(pictures=False)
        return plan_job(CaptionSet.from_settings(values, self._read), settings, counter=counter), passed_over

    def create_run(self, values: Values, counter: Counter) -> tuple[Run, str]:
        """Returns the check's report too."""
        name = safe_name(values.get("name", ""))
        job, passed_over = self.job(values, counter)
        return create_named_run(self.host.runs, name, job), "\n".join([*passed_over, *job.check.describe(most=3)])

    def exported(self, values: Values) -> dict[str, Any]:
        """For the command line, which knows no host and may start in another folder."""
        paths = {name: typed_path(values[name]) for name in ("data", "regularisation_data") if values.get(name)}
        # A model that is no file here may be a name on the hub.
        paths |= {
            name: typed_path(path)
            for name, path in self.model_paths(values).items()
            if path and typed_path(path).exists()
        }
        out = self.host.runs / safe_name(values.get("name", ""))
        return {**values, **asdict(self.settings(values)), **paths, "mode": values.get("mode"), "out": out}

    def write_demo(self) -> None:
        host = self.host
        if not host.demo_data.exists():
            with publishing(host.demo_data) as scratch:
                demo.write_dataset(scratch)
        if not host.demo_model.exists():
            with publishing(host.demo_model) as scratch:
                run_job(demo.WRITING_MODEL, str(scratch))
