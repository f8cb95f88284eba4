"""From settings to a run folder. Whatever can be refused is refused here, before any model loads."""

import posixpath
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..dataset.caption_set import CaptionSet
from ..dataset.checks.rules import unfilled_trigger
from ..dataset.dataset import Dataset
from ..dataset.images.loading import Picture, has_alpha
from ..dataset.length import planned_steps, steps_for_epochs
from ..dataset.resolution import with_dataset_resolution
from ..dataset.survey import Counter, survey
from ..errors import TagloomError, not_installed
from ..families.checkpoint import Checkpoint
from ..families.table import family_of
from ..files import numbered, typed_path
from ..jobs.processes import other_python
from ..model_files.assembly import check_part_files, with_part_files
from ..model_files.finder import find_checkpoint
from ..model_files.limits import check_settings, with_token_limit
from ..randomness import text_key
from ..settings import TrainSettings
from ..settings.presets import with_saves
from ..settings.prompts import check_prompts
from ..settings.unused import refuse_unused, unused
from ..weights.lora_file import read_lora_shape
from .job import TrainingJob
from .run import Run
from .state import State

# A state holds weights and moments of one shape, on one base model.
_FIXED_IN_A_CHAIN = (
    *("mode", "rank", "alpha", "conv_rank", "dora", "train_text_encoder", "clip_skip", "prediction"),
    *("optimizer", "fused_backward", "ema_decay", "optimizer_args"),
    *("conv_alpha", "layers", "layer_filter", "train_norms", "lokr_factor", "lokr_full_matrix", "lokr_decompose_both"),
)


def plan_job(
    captions: CaptionSet, settings: TrainSettings, start: State | None = None, counter: Counter | None = None
) -> TrainingJob:
    """With `start`, `steps` and `epochs` count from that state on."""
    _check_accepted(settings)
    _check_libraries(settings)
    if not start or settings.sample_prompts != Run.of(start).settings().sample_prompts:
        check_prompts(settings.sample_prompts or "")
    checkpoint = with_part_files(find_checkpoint(settings.model), settings)
    if not start:
        check_part_files(checkpoint)
    check_settings(checkpoint, settings)
    if start:  # its weights decide which layers are adapted
        checkpoint = replace(checkpoint, extra_lora_layers=Run.of(start).checkpoint().extra_lora_layers)
    elif settings.initial_lora:
        checkpoint = family_of(checkpoint).with_initial_lora(checkpoint, typed_path(settings.initial_lora))
    captions = captions.counted_by(checkpoint.tokenizer)
    captions = replace(captions, recipe=with_token_limit(captions.recipe, checkpoint))
    digest = checkpoint.digest()
    if not start:
        settings = with_dataset_resolution(settings, captions.dataset)
    settings = _resolve(settings, checkpoint, digest, start)
    dataset, pictures = survey(captions.dataset, counter, settings.masked_loss)
    dataset = _hold_out(dataset.accepted(), pictures, settings.validation_images)
    job = TrainingJob(settings, checkpoint, digest, replace(captions, dataset=dataset), pictures, 0, start)
    _check_captions(job.captions, pictures, settings)
    steps = planned_steps(job.plan, settings)
    return ending_at(replace(job, settings=_in_steps(job, steps)), job.first_step + steps)


def _check_accepted(settings: TrainSettings) -> None:
    if settings.not_honoured and not settings.accept_recipe:
        cause = f"Tagloom cannot follow these keys of the recipe, so its result would differ: {settings.not_honoured}"
        raise TagloomError(cause, "To train without them, turn on accept_recipe.")


def _in_steps(job: TrainingJob, steps: int) -> TrainSettings:
    """With what was given in shares and epochs counted in steps. An extension then leaves it as it is."""
    settings = with_saves(job.settings, steps)
    if settings.warmup_share:
        warmup = round(settings.warmup_share * (settings.total_steps or steps))
        if job.start:
            warmup = Run.of(job.start).settings().warmup_steps
        settings = replace(settings, warmup_steps=warmup)
    if settings.text_encoder_epochs:
        last = steps_for_epochs(job.plan, settings, settings.text_encoder_epochs)
        settings = replace(settings, text_encoder_steps=max(1, min(last, settings.text_encoder_steps or last)))
    return settings


def _check_captions(captions: CaptionSet, pictures: tuple[Picture, ...], settings: TrainSettings) -> None:
    """For what only the dataset can show to be of no effect."""
    examples = captions.dataset.examples
    if problem := unfilled_trigger(captions):
        raise TagloomError(problem.cause, problem.remedy, problem.file)
    is_weighed = any(source.regularisation_weight != 1 for source in captions.dataset.sources)
    if is_weighed and not any(example.caption.regularises for example in examples):
        raise unused("regularisation_weight", "regularisation_data")
    has_weights = any(rules.tag_weights for rules in captions.recipe.rules)
    if has_weights and not any(captions.recipe.shuffle.heeds_weights(example.caption) for example in examples):
        raise unused("tag_weights", "shuffle_tags")
    masks = (picture.mask for picture in pictures)
    transparent = (has_alpha(example.path) for example in examples)
    if settings.masked_loss and not (any(masks) or any(transparent)):
        remedy = "Save each mask as NAME-masklabel.png beside its image, or turn masked_loss off."
        raise TagloomError("masked_loss does nothing, since no image has a mask or transparency", remedy)


def _check_libraries(settings: TrainSettings) -> None:
    wanted = ["torch", "diffusers", "transformers"]
    if package := settings.optimizer_spec.package:
        wanted.append(package)
    if settings.tensorboard:
        wanted.append("tensorboard")
    if missing := [name for name in wanted if not other_python() and not find_spec(name)]:
        raise not_installed(*missing)


def _resolve(settings: TrainSettings, checkpoint: Checkpoint, digest: str, start: State | None) -> TrainSettings:
    if settings.clip_skip > checkpoint.text_layers:
        raise TagloomError(
            f"clip_skip cannot be '{settings.clip_skip}'. This model allows 1 to {checkpoint.text_layers}."
        )
    if settings.initial_lora:
        settings = _fitting(settings, typed_path(settings.initial_lora))
    if start:
        settings = _continuing(settings, digest, start)
    settings = replace(settings, model=checkpoint.pickle or checkpoint.path)
    completed = family_of(checkpoint).complete(settings, checkpoint.resolution)
    earlier = Run.of(start).settings() if start else None
    refuse_unused(settings, completed, earlier)
    return completed


def _fitting(settings: TrainSettings, lora: Path) -> TrainSettings:
    """With room for all that the LoRA holds."""
    shape = read_lora_shape(lora)
    if (settings.rank or shape.rank) < shape.rank:
        raise TagloomError(f"its rank is {shape.rank}", "Leave rank out, or set it at least as high.", lora)
    values: dict[str, Any] = {name: max(value, getattr(settings, name) or 0) for name, value in shape._asdict().items()}
    return replace(settings, initial_lora=str(lora), **values)


def _continuing(settings: TrainSettings, digest: str, start: State) -> TrainSettings:
    header = Run.of(start).header()
    earlier = Run.of(start).settings()
    if header["checkpoint_digest"] != digest:
        raise TagloomError(f"The state was trained on {header['checkpoint']['name']}. Pick that checkpoint.")
    if settings.initial_lora not in (None, earlier.initial_lora):
        raise TagloomError("initial_lora does nothing when a state is continued", "Leave out one of them.")
    for name in _FIXED_IN_A_CHAIN:
        if (now := getattr(settings, name)) not in (None, was := getattr(earlier, name)):
            raise TagloomError(f"The state was trained with {name} {was}, and cannot go on with {now}. Set it back.")
    fixed = {name: getattr(earlier, name) for name in _FIXED_IN_A_CHAIN}
    return replace(settings, total_steps=settings.total_steps or earlier.total_steps, **fixed)


def ending_at(job: TrainingJob, last_step: int) -> TrainingJob:
    if job.settings.schedule == "constant":
        return replace(job, last_step=last_step)
    if (total := job.settings.total_steps or last_step) < last_step:
        raise TagloomError(
            f"The {job.settings.schedule} schedule ends at step {total}, before {last_step}",
            "Start anew with a higher total_steps or the constant schedule, perhaps from the result.",
        )
    return replace(job, settings=replace(job.settings, total_steps=total), last_step=last_step)


def _hold_out(dataset: Dataset, pictures: tuple[Picture, ...], count: int) -> Dataset:
    """Chosen by content: the same ones whatever the seed, and a copy is held out with its original."""
    pairs = list(zip(dataset.examples, pictures, strict=True))
    own = {p.digest: posixpath.dirname(e.name) for e, p in pairs if not e.caption.regularises}
    if count and count >= len(own):
        raise TagloomError(f"validation_images cannot be '{count}': there are {len(own)} images. Lower it.")
    folders: dict[str, list[str]] = {}
    for digest in sorted(own, key=text_key):
        folders.setdefault(own[digest], []).append(digest)
    # The folders take turns, the largest first. None gives its last image while another can spare one.
    turns = {}
    for digests in folders.values():
        for turn, digest in enumerate(digests):
            is_last = turn == len(digests) - 1
            turns[digest] = (is_last, turn, -len(digests), text_key(digest))
    held = set(sorted(turns, key=turns.__getitem__)[:count])
    examples = []
    for example, picture in pairs:
        examples.append(example._replace(multiply=0) if picture.digest in held else example)
    return replace(dataset, examples=tuple(examples))


def check_unused(folder: Path) -> None:
    if Run(folder).exists():
        raise TagloomError(
            f'{folder}: a run is already here. Pick another name, or go on with: tagloom resume "{folder}"'
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TagloomError(f"{folder}: already exists, and nothing is overwritten. Pick a new or empty folder.")


def create_run(folder: Path, job: TrainingJob) -> Run:
    check_unused(folder)
    run = Run(folder)
    try:
        run.write(job)
    except OSError as error:
        raise TagloomError(f"{folder}: cannot be written ({error.strerror}). Pick another folder.") from None
    return run


def create_named_run(parent: Path, name: str, job: TrainingJob) -> Run:
    return create_run(free_folder(parent, name), job)


def free_folder(parent: Path, name: str) -> Path:
    """Called `name`, or `name-2` and so on."""
    return next(folder for folder in numbered(parent, name) if not folder.exists())
