"""What may be changed about a run before it goes on: its length, and where its model and its images are."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ..dataset.dataset import Dataset, Example
from ..dataset.formats.reading import read_dataset
from ..dataset.survey import survey
from ..errors import TagloomError
from ..files import typed_path
from ..model_files.assembly import with_part_files
from ..model_files.finder import find_checkpoint
from ..settings import DatasetSettings
from .delivery import deliver
from .job import TrainingJob
from .run import Run
from .setup import ending_at

Read = Callable[[DatasetSettings], Dataset]
MOVED_MODELS = ("model", "text_encoder_file", "clip_file", "vae_file")
MOVED_DATASETS = ("data", "regularisation_data")


def prepare_resume(run: Run, values: Mapping[str, Any], read: Read = read_dataset) -> None:
    """With `steps` in all and the new places among `values`, where those are set. A damaged run is refused here."""
    job = run.job()
    models = {name: str(values[name]) for name in MOVED_MODELS if values.get(name)}
    datasets = {name: str(typed_path(values[name])) for name in MOVED_DATASETS if values.get(name)}
    if models or datasets:
        with run.lock(1):
            if models:
                job = _with_moved_model(job, models)
            if datasets:
                _move_datasets(run, job, datasets, read)
            run.write_header(job)
    if values.get("steps"):
        extend_run(run, values["steps"])


def extend_run(run: Run, steps: int) -> None:
    """Make it `steps` long in all. Its result stays until there is a new one, and is kept as the save of its step."""
    job = run.job()
    if steps == job.last_step:
        return
    with run.lock(1):
        state = run.latest_state()
        if state and steps <= state.step:
            raise TagloomError(f"this run has trained {state.step} steps already", "Give the steps in all.", run.folder)
        longer = ending_at(job, steps)
        if run.has_result():
            save = run.save_at(job.last_step)
            deliver(run.result, save.parent, save.stem)
            run.extension_mark.touch()
        run.write_header(longer)


def _with_moved_model(job: TrainingJob, places: dict[str, Any]) -> TrainingJob:
    """Only the paths change: what was once read from the files decides the arithmetic, and stays."""
    settings = replace(job.settings, **places)
    found = job.checkpoint.moved_to(with_part_files(find_checkpoint(settings.model), settings))
    if found.digest() != job.checkpoint_digest:
        cause = f"{' and '.join(places.values())}: not the weights that this run began with"
        raise TagloomError(cause, f"Give the place of {job.checkpoint.name} and its parts.")
    return replace(job, checkpoint=found, settings=replace(settings, model=found.pickle or found.path))


def _move_datasets(run: Run, job: TrainingJob, places: dict[str, str], read: Read) -> None:
    """Images are found by their content. The captions stay those that the run began with."""
    stored = run.read_sources()
    sources = [DatasetSettings.pick(source) for source in stored["datasets"]] or [DatasetSettings()]
    examples = list(job.captions.dataset.examples)
    for name, place in places.items():
        number = 0 if name == "data" else len(sources) - 1
        old_place = sources[number].data
        sources[number] = replace(sources[number], data=place)
        if name == "regularisation_data" and not (number and any(e.caption.regularises for e in examples)):
            raise TagloomError("This run has no regularisation_data", "Leave it out.")
        found = _by_content(read(sources[number]))
        if found.keys().isdisjoint(picture.digest for picture in job.pictures):
            raise TagloomError("holds none of this run's images", "Give the place where they are now.", place)
        pairs = zip(examples, job.pictures, strict=True)
        examples = [_moved(example, found.get(picture.digest, [])) for example, picture in pairs]
        if old_place:
            stored["files"] = {_rebased(path, old_place, place): digest for path, digest in stored["files"].items()}
            stored["skipped"] = [_rebased(path, old_place, place) for path in stored["skipped"]]
    if stored["datasets"]:
        stored["datasets"] = list(map(asdict, sources))
    run.write_sources(stored)
    run.write_examples(examples, job.pictures)


def _by_content(dataset: Dataset) -> dict[str, list[Example]]:
    readable, pictures = survey(dataset)
    found: dict[str, list[Example]] = {}
    for example, picture in zip(readable.examples, pictures, strict=True):
        found.setdefault(picture.digest, []).append(example)
    return found


def _moved(example: Example, alike: list[Example]) -> Example:
    """Of several copies, the one with its name."""
    namesakes = [other for other in alike if f"/{example.name}".endswith(f"/{other.name}")]
    return example._replace(path=(namesakes or alike or [example])[0].path)


def _rebased(path: str, old_place: str, new_place: str) -> str:
    old = typed_path(old_place)
    new = typed_path(new_place)
    if new.is_file() and typed_path(path) != old:  # a list or a config, whose files have moved with it
        old = old.parent
        new = new.parent
    with suppress(ValueError):
        return str(new / typed_path(path).relative_to(old))
    return path
