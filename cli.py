"""The command line."""

import gc
import io
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TextIO

from .command_flags import Command, Values, read_flags
from .engine.captions.draw import describe
from .engine.dataset.caption_set import CaptionSet
from .engine.dataset.checks.check import describe_warnings
from .engine.dataset.checks.rules import preview_warnings
from .engine.dataset.dataset import Dataset
from .engine.dataset.editing.bulk import TagEdit, chosen_rows, plan_edit
from .engine.dataset.editing.undo import undo
from .engine.dataset.exposure import describe_exposure, measure_exposure, write_csv
from .engine.dataset.formats.reading import read_dataset
from .engine.dataset.search import TagIndex
from .engine.demo import dataset as demo
from .engine.errors import TagloomError, missing_package
from .engine.families.table import DEFAULT_FAMILY, FAMILIES
from .engine.files import numbered, typed_path, write_new
from .engine.importers.reading import read_recipe
from .engine.model_files.finder import tokenizer_of
from .engine.report import wording
from .engine.report.asking import report_on
from .engine.runs.account import Account
from .engine.runs.advice import describe_plan, diagnose
from .engine.runs.charts import sample_sheet
from .engine.runs.requests import check_dataset, counted_captions, new_run
from .engine.runs.resuming import MOVED_DATASETS, MOVED_MODELS, prepare_resume
from .engine.runs.run import Run
from .engine.runs.setup import plan_job
from .engine.runs.worker import Worker
from .engine.settings import CAPTION_GROUPS, SETTINGS, DatasetSettings, Setting, TrainSettings, schema
from .engine.settings.config import CARD, CSV, EPOCH, JSON, OUT, config_text
from .engine.settings.editing import ChoiceSettings, EditSettings, TaggerSettings
from .engine.settings.report import ReportSettings
from .engine.settings.training_groups import BucketSettings
from .engine.tagging.tagging import tag_images
from .progress_bars import counting_bar, progress_bar, show_progress

EPOCHS = Setting("epochs", int, None, "How many epochs to show. Default: 1.", 1, 10**6)
MODEL = replace(SETTINGS["model"], help="Count tokens as this model does.")
START = Setting("start", bool, True, "With --no_start, only make the run folder: for resume, or for your own torchrun.")
DRY_RUN = Setting("dry_run", bool, False, "Only say how many images would change.")
CONFIG = Setting("config", str, None, "A YAML file of settings, or another trainer's recipe. Flags win over it.")


class _Exit(Exception):
    """The command has said all there is to say, and ends with this code."""


def captions(values: Values) -> None:
    """Show the captions exactly as training will use them."""
    caption_set = _counted(values).accepted()
    _warn(caption_set)
    draws = caption_set.preview(values.get("epoch", 0), values.get("epochs") or 1)
    if values.get("json"):
        _print((draw.to_json() for draw in draws), sys.stdout)
    else:
        _print(describe(draws), sys.stdout)


def check(values: Values) -> None:
    """Report all that is wrong or doubtful in a dataset, and how it will be trained."""
    with counting_bar("Checking images") as counter:
        report = check_dataset(_counted(values), values, counter)
    if values.get("json"):
        print(json.dumps(report.to_json(), ensure_ascii=False))
    else:
        _print(report.describe(), sys.stdout)
    if report.captions.dataset.errors:
        raise _Exit(1)


def exposure(values: Values) -> None:
    """Show how often each tag reaches the model."""
    caption_set = _counted(values).accepted()
    _warn(caption_set)
    report = measure_exposure(caption_set, values.get("epoch", 0), values.get("epochs") or 10)
    if values.get("csv"):
        write_csv(report, typed_path(values["csv"]))
    records = (json.dumps(tag._asdict(), ensure_ascii=False) for tag in report.tags)
    _print(records if values.get("json") else describe_exposure(report, most=40), sys.stdout)


def tag(values: Values) -> None:
    """Write captions for the images that have none, with a WD tagger."""
    with progress_bar() as watch:
        report = tag_images(_dataset(values), TaggerSettings.pick(values), watch)
    print(report)


def edit(values: Values) -> None:
    """Add, remove or rename tags in many caption files. With none of those, list the tags."""
    dataset = _dataset(values)
    choice = ChoiceSettings.pick(values)
    change = TagEdit.pick(values)
    rows: Sequence[int] = range(len(dataset.examples))
    if any(astuple(choice)) or not change.title:
        index = TagIndex(dataset.examples)
        rows = chosen_rows(index, *astuple(choice))
    _print((f"Left out: {error}" for error in dataset.errors), sys.stderr)
    if not change.title:
        _print((f"{count:6}  {tag}" for tag, count in index.counts(rows).most_common()), sys.stdout)
        if traits := index.traits(rows):
            print(f"For a character, remove these, and its trigger learns them: {', '.join(traits)}", file=sys.stderr)
        return
    planned = plan_edit(dataset, rows, change)
    if values.get("dry_run"):
        print(planned.describe(done=False))
    else:
        print(planned.apply())


def undo_edit(values: Values) -> None:
    """Take back the last edit or tagging of a folder."""
    settings = DatasetSettings(caption_extension=values.get("caption_extension"))
    print(undo(str(typed_path(values["data"])), settings.caption_suffixes))


def _dataset(values: Values) -> Dataset:
    return read_dataset(DatasetSettings.pick(values))


def train(values: Values) -> None:
    """Train a LoRA or a full fine-tune."""
    if not values.get("out"):
        raise TagloomError("No run folder is set. Add --out with the name of a new folder.")
    with counting_bar("Checking images") as counter:
        run, job = new_run(typed_path(values["out"]), values, counter)
    _print([*job.check.describe(most=3), job.describe_length()], sys.stderr)
    if values.get("start", True):
        _follow(run)


def plan(values: Values) -> None:
    """Say what training would hold where, how much VRAM and RAM it needs, and how long it takes."""
    with counting_bar("Checking images") as counter:
        job = plan_job(CaptionSet.from_settings(values), TrainSettings.pick(values), counter=counter)
    with progress_bar() as watch:
        lines = describe_plan(job, values.get("card"), watch)
    _print(lines, sys.stdout)


def recipe(values: Values) -> None:
    """Show how Tagloom reads another trainer's recipe, or the settings inside a LoRA."""
    imported = read_recipe(typed_path(values["file"]))
    if values.get("out"):
        write_new(typed_path(values["out"]), config_text(imported.values()))
    if values.get("json"):
        print(json.dumps(imported._asdict(), ensure_ascii=False))
    else:
        _print(imported.describe(), sys.stdout)


def doctor(values: Values) -> None:
    """Show the versions, the GPU, and which fast ways work on it. Paste it into a bug report."""
    print("Trying the fast ways, which takes up to two minutes…", file=sys.stderr)
    with progress_bar() as watch:
        lines = diagnose(watch)
    _print(lines, sys.stdout)


def resume(values: Values) -> None:
    """Go on with a run from its last saved state."""
    run = Run(typed_path(values["run"]))
    prepare_resume(run, values)
    _follow(run, values.get("processes"))


def report(values: Values) -> None:
    """Measure what each save of a run has learned of each tag, and name the best save."""
    run = Run(typed_path(values["run"]))
    with progress_bar() as watch:
        found = report_on(run, ReportSettings.pick(values), watch)
    if values.get("json"):
        _print((json.dumps(record, ensure_ascii=False) for record in found.records()), sys.stdout)
        return
    _print([*wording.describe(found), "", f"The best save: {run.save_of(found.best.step)}"], sys.stdout)
    _print((f"Saves by strengths: {path}" for path in found.grids(run)), sys.stdout)


def ui(values: Values) -> None:
    """Open the tab in a browser, without a webui."""
    from .ui.standalone import serve

    serve(values.get("port"), values.get("runs"))


def run_demo(values: Values) -> None:
    """Teach a tiny model a new shape: offline, and in a minute on a CPU."""
    free_names = (path for path in numbered(Path(), "tagloom-demo") if not path.exists())
    folder = typed_path(values.get("out") or next(free_names))
    data = folder / "data"
    model = folder / "model"
    run = folder / "run"
    if taken := [path for path in (data, model, run) if path.exists()]:
        raise TagloomError(f"{taken[0]}: already exists, and nothing is overwritten. Pick another --out.")
    from .engine.demo.model import write_model

    print(f"Writing a dataset and a tiny model to {folder}", file=sys.stderr)
    demo.write_dataset(data)
    family = FAMILIES[values.get("family", DEFAULT_FAMILY.name)]
    write_model(model, family.name)
    train(demo.settings_for(family) | {"data": data, "model": model, "out": run})
    if family is DEFAULT_FAMILY:
        before, *_, after = Account.read(Run(run)).samples().values()
        sheet = next(path for path in numbered(folder, "before-and-after", ".png") if not path.exists())
        rows = {f"Before: '{demo.CONCEPT}' in three colours, and 'a circle'": before, "After: the same prompts": after}
        sample_sheet(rows).save(sheet)
        print(f"The model knew six shapes and no cross. It was taught that {demo.CONCEPT} is a cross.")
        print(f"  Before and after:      {sheet}")
    else:
        print("This model has random weights, so it draws only noise. Every other part is the real thing.")
    print(
        f"  Images and captions:   {data}\n"
        f"  What each step taught: {Run(run).caption_log}\n"
        f'Next, try:  tagloom report "{run}"    or:  tagloom ui'
    )


def _counted(values: Values) -> CaptionSet:
    if values.get("config") and values.get("model"):  # a config's model need not be on the machine that previews
        try:
            tokenizer_of(values["model"])
        except TagloomError as error:
            print(f"Warning: tokens are counted without the model. {error}", file=sys.stderr)
            values = values | {"model": None}
    return counted_captions(values)


def _warn(caption_set: CaptionSet) -> None:
    _print(describe_warnings(preview_warnings(caption_set), most=20), sys.stderr)


def _print(lines: Iterable[str], stream: TextIO) -> None:
    stream.writelines(line + "\n" for line in lines)


def _follow(run: Run, processes: int | None = None) -> None:
    with Worker(run, processes) as worker:
        try:
            show_progress(worker)
        except KeyboardInterrupt:
            print("Saving and stopping. Press Ctrl-C again to end at once.", file=sys.stderr)
            worker.stop()
            try:
                show_progress(worker)
            except KeyboardInterrupt:
                worker.kill()
                raise
        progress = worker.poll()
    account = Account(run, progress)
    if account.status != "finished":
        print(f'{progress.describe()} Go on with: tagloom resume "{run.folder}"')
        raise _Exit(130)
    print(f"{progress.describe()} The result is {account.result}")
    _print(account.describe_best(), sys.stdout)


_CAPTION_FLAGS = [*schema(*CAPTION_GROUPS).values(), CONFIG]
_PRESET = replace(SETTINGS["preset"], help="As for train, where a preset shuffles the tags.")
_SIZES = ("resolution", "batch_size", "accumulation", "processes", "masked_loss", "model", *schema(BucketSettings))
_MOVED = (*MOVED_DATASETS, *MOVED_MODELS)
_DATA = ("data", "?", SETTINGS["data"].help)
_FOLDER = ("data", None, "The folder of images.")
_READING_FLAGS = [
    SETTINGS[name] for name in ("caption_encoding", "caption_separator", "caption_extension", "keep_sentences")
]
COMMANDS: dict[str, Command] = {
    "captions": (captions, _DATA, [EPOCH, EPOCHS, JSON, MODEL, _PRESET, *_CAPTION_FLAGS]),
    "check": (check, _DATA, [JSON, _PRESET, *(SETTINGS[name] for name in _SIZES), *_CAPTION_FLAGS]),
    "exposure": (
        exposure,
        _DATA,
        [
            EPOCH,
            replace(EPOCHS, help="How many epochs to count. Default: 10."),
            JSON,
            CSV,
            MODEL,
            _PRESET,
            *_CAPTION_FLAGS,
        ],
    ),
    "tag": (tag, _FOLDER, [*schema(TaggerSettings).values(), *_READING_FLAGS]),
    "edit": (edit, _FOLDER, [*schema(EditSettings, ChoiceSettings).values(), DRY_RUN, *_READING_FLAGS]),
    "undo": (undo_edit, _FOLDER, [SETTINGS["caption_extension"]]),
    "train": (train, None, [OUT, START, *schema(TrainSettings).values(), *_CAPTION_FLAGS]),
    "plan": (plan, None, [CARD, OUT, START, *schema(TrainSettings).values(), *_CAPTION_FLAGS]),
    "recipe": (
        recipe,
        ("file", None, "The recipe, or a trained .safetensors file."),
        [JSON, Setting("out", str, None, "Write its settings to this new YAML file too.")],
    ),
    "doctor": (doctor, None, []),
    "resume": (
        resume,
        ("run", None, "The run folder."),
        [
            replace(SETTINGS["steps"], help="Train to this many steps in all."),
            replace(SETTINGS["processes"], default=None, help="Share the same batches among this many GPUs."),
            *(replace(SETTINGS[name], help="Where it is now, if it has moved.") for name in _MOVED),
        ],
    ),
    "report": (report, ("run", None, "The run folder."), [JSON, *schema(ReportSettings).values()]),
    "ui": (
        ui,
        None,
        [
            Setting("port", int, None, "Default: the first free port from 7860.", 1, 65535),
            Setting("runs", str, None, "Where run folders go. Default: tagloom-runs in your home folder."),
        ],
    ),
    "demo": (
        run_demo,
        None,
        [
            Setting("out", str, None, "Default: tagloom-demo."),
            Setting("family", str, DEFAULT_FAMILY.name, "The tiny model's kind.", choices=FAMILIES.keys()),
        ],
    ),
}

# What front ends start in a process of its own. Users' torchrun starts `worker` too.
_INNER = {
    "worker": "tagloom.engine.training.process:work",
    "launcher": "tagloom.engine.training.machine.launcher:launch",
    "job": "tagloom.engine.jobs.serving:serve",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        if arguments[0] in _INNER:
            return resolve_name(_INNER[arguments[0]])(*arguments[1:])
        gc.set_threshold(200_000)  # a dataset is millions of small tuples and no cycles; sweeping them wastes a tenth
        values = read_flags(arguments, COMMANDS)
        COMMANDS[values["command"]][0](values)
        sys.stdout.flush()
    except _Exit as ending:
        return int(ending.args[0])
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        print(f"Error: {missing_package(error)}", file=sys.stderr)
        return 1
    except (TagloomError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0
