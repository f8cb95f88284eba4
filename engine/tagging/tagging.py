"""Which images are tagged, and how the tags get into their captions."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from typing import Any

from ..captions.rules import matchable
from ..dataset.dataset import Dataset
from ..dataset.editing.caption_files import CaptionFiles, Sidecars
from ..dataset.editing.comma_list import CaptionEntry, Sections, TextCaption, as_one_tag, with_tags
from ..dataset.editing.text_file import Change
from ..errors import TagloomError, blaming
from ..files import DiskFull
from ..jobs.events import Watcher
from ..jobs.kind import JobKind
from ..jobs.running import job_answers
from ..settings.editing import TaggerSettings
from .writing import CaptionWriter

_TAGGING = JobKind("the tagger", "tagloom.engine.tagging.networks:tag")
_MOST_NAMED = 10


def tag_images(dataset: Dataset, settings: TaggerSettings, watch: Watcher) -> str:
    """Returns what was done, in words. Each caption is written as soon as its tags are known."""
    files = CaptionFiles(dataset)
    every = [files.of(path) for path in dict.fromkeys(example.path for example in dataset.examples)]
    # This reads each caption now, so that one that is edited meanwhile is noticed and left alone.
    wanted = [one for one in every if not one.is_listed and (not one.written or settings.existing != "keep")]
    if not wanted:
        return "Every image has a caption already. To tag them all the same, set existing to append or replace."
    writer = CaptionWriter(every)
    errors = [str(error) for error in dataset.errors]
    unsure = 0
    with closing(_answers(wanted, settings, watch)) as answers:
        for sidecars, answer in answers:
            try:
                with blaming(sidecars.image):
                    writer.write(sidecars, _changes(sidecars, answer, settings))
            except DiskFull:
                raise
            except TagloomError as error:
                errors.append(str(error))
            else:
                if not answer["tags"]:
                    unsure += 1
    notes = [f"Not tagged: {error}" for error in errors[:_MOST_NAMED]]
    if len(errors) > _MOST_NAMED:
        notes.append(f"Not tagged: {len(errors) - _MOST_NAMED} more.")
    if unsure:
        notes.append(f"For {unsure} of them it was sure of no tag. To get some, lower threshold.")
    if apart := writer.named_apart:
        notes.append(f"{len(apart)} share their name with another image, so their captions are named like {apart[0]}.")
    return "\n".join([f"Tagged {writer.tagged} of {len(every)} images.", *notes])


def _answers(
    wanted: list[Sidecars], settings: TaggerSettings, watch: Watcher
) -> Generator[tuple[Sidecars, dict[str, Any]], None, None]:
    """An image counts as done once its answer has been dealt with."""
    phase = "Starting"
    done = 0

    def show(new_phase: str, *_: int) -> None:
        nonlocal phase
        phase = new_phase
        watch(phase, done, len(wanted))

    images = [sidecars.image for sidecars in wanted]
    with closing(job_answers(_TAGGING, asdict(settings), images, watch=show)) as answers:
        for answer in answers:
            yield wanted[done], answer
            done += 1
            show(phase)


def _changes(files: Sidecars, answer: dict[str, Any], settings: TaggerSettings) -> list[Change]:
    if "error" in answer:
        raise TagloomError(answer["error"].removeprefix(f"{files.image}: "))
    separator = files.reader.separator
    own = Sections([], [], [])
    if settings.existing == "append" and files.written:
        for _, document in files.written:
            for section, entries in zip(own, document.sections, strict=True):
                section += (entry._replace(place=None) for entry in entries)
        if isinstance(files.written[0][1], TextCaption) and not own.head:  # its first tag is its main prompt
            own = Sections(own.tags[:1], own.tags[1:], own.tail)
    else:
        own.head.extend(map(CaptionEntry, _named_words(files)))
    present = {matchable(tag) for tag in (*files.inherited, *(entry.text for section in own for entry in section))}
    new = [
        CaptionEntry(as_one_tag(tag, separator), weight=chance if settings.weights else 1)
        for tag, chance in answer["tags"].items()
        if matchable(tag) not in present
    ]
    if new:
        return files.changes_for(own._replace(tags=with_tags(own.tags, new)))
    return []


def _named_words(files: Sidecars) -> list[str]:
    """What its folder's or its own name says, which often is the trigger."""
    pieces = list(files.words().pieces)
    if files.around.words or not files.written:
        return pieces
    # Beside a caption, a file's name counts only as far as that caption repeats it.
    held = {matchable(entry.text) for _, document in files.written for part in document.sections for entry in part}
    return [piece for piece in pieces if matchable(piece) in held]
