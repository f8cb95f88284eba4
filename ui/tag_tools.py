"""Captioning with a tagger, editing many captions at once, and taking either back."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gradio as gr

from ..engine.dataset.editing.bulk import EditPlan, TagEdit, plan_edit
from ..engine.dataset.editing.caption_files import editable_folders
from ..engine.dataset.editing.undo import last_step, undo
from ..engine.errors import TagloomError
from ..engine.files import typed_path
from ..engine.jobs.events import Watcher
from ..engine.phrases import quantity
from ..engine.settings import SETTINGS, DatasetSettings, schema
from ..engine.settings.editing import TAGGERS, EditSettings, TaggerSettings
from ..engine.tagging.tagging import tag_images
from . import markup
from .browsing import FILTERS
from .library import Library, Values
from .markup import with_labels
from .widgets import Form

_TAGGER = schema(TaggerSettings)
_EDITS = {f"edit_{name}": setting for name, setting in schema(EditSettings).items()}  # the run has the same names


class TagTools:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._host = library.host
        self._form = form
        with gr.Accordion("Write captions with a tagger", open=False):
            form.settings(*_TAGGER, table=_TAGGER)
            with gr.Row():
                form.add("tag", gr.Button, "Tag the images", variant="primary")
                form.add("stop_tagging", gr.Button, "Stop", interactive=False)
            form.add("tagging", gr.HTML)
        with gr.Accordion("Edit the shown images", open=False):
            for name, setting in _EDITS.items():
                form.add(name, gr.Textbox, label=setting.label, info=with_labels(setting.help), max_lines=1)
            info = "Nearly all images have these. Tick them for a character: they go, and its trigger learns them."
            form.add("traits", gr.CheckboxGroup, [], label="Fold into the trigger", info=info, visible=False)
            form.add("planned", gr.HTML)
            form.add("apply", gr.Button, "Apply", variant="primary", interactive=False)
        form.add("edited", gr.HTML)
        form.add("undo", gr.Button, "Undo", size="sm", visible=False)

    def wire(self) -> list[dict[str, Any]]:
        """Returns the calls that show it anew."""
        form = self._form
        inputs = [*SETTINGS, *FILTERS, *_EDITS, "traits"]
        plan = form.call(self._plan, inputs, "planned apply")
        offer = form.call(self._offer, inputs, "traits undo")
        form.on_change([*_EDITS, "traits"], plan)
        form["apply"].click(**form.call(self._apply, inputs, f"edited revision traits {' '.join(_EDITS)}"))
        form["undo"].click(**form.call(self._undo, schema(DatasetSettings), "edited revision tagging"))
        status = "tagging tag stop_tagging revision"
        form.on_change(["pulse"], form.call(self._status, [], status))
        form["tag"].click(**form.call(self._tag, [*schema(DatasetSettings), *_TAGGER], f"{status} edited"))
        form["stop_tagging"].click(**form.call(self._stop, [], status))
        return [offer, plan]

    def pulse(self) -> str:
        return f"{self._host.tagging.words} {self._host.tagging.busy} {self._library.revision}"

    def _planned(self, values: Values) -> EditPlan | None:
        typed = {setting.name: values.get(name, "") for name, setting in _EDITS.items()}
        typed["remove_tags"] = ", ".join(filter(None, [typed["remove_tags"].strip(), *values.get("traits", [])]))
        if not (edit := TagEdit.pick(typed)).title:
            return None
        dataset = self._library.shelf(values).dataset
        rows = [row for row in self._library.shown_rows(values) if row < len(dataset.examples)]
        return plan_edit(dataset, rows, edit)

    def _plan(self, values: Values) -> dict[str, Any]:
        try:
            plan = self._planned(values)
        except (TagloomError, OSError) as error:
            words = markup.message(markup.within(values.get("data"), str(error)), "warning")
            return {"planned": words, "apply": gr.update(value="Apply", interactive=False)}
        count = plan.changed if plan else 0
        button = f"Change {quantity(count, 'image')}" if count else "Apply"
        words = plan.describe(done=False) if plan else ""
        return {"planned": markup.message(words), "apply": gr.update(value=button, interactive=bool(count))}

    def _offer(self, values: Values) -> dict[str, Any]:
        traits = []
        title = ""
        with suppress(TagloomError, OSError):  # the report says why
            traits = self._library.shelf(values).index.traits(self._library.shown_rows(values))
            title = self._last_step(values)[1]
        ticked = [tag for tag in values.get("traits", []) if tag in traits]
        return {
            "traits": gr.update(choices=traits, value=ticked, visible=bool(traits)),
            "undo": gr.update(value=f"Undo {title[:80]}", visible=bool(title)),
        }

    def _last_step(self, values: Values) -> tuple[str, str]:
        """Its dataset's folder, and its title."""
        roots = [str(source.data) for source in editable_folders(self._library.shelf(values).dataset)]
        steps = [(step.record.stat().st_mtime, root, step.title) for root in roots if (step := last_step(root))]
        return max(steps, default=(0, roots[0], ""))[1:]

    def _apply(self, values: Values) -> dict[str, Any]:
        def write() -> str:
            plan = self._planned(values)
            answer.update(dict.fromkeys(_EDITS, ""), traits=[])
            return plan.apply() if plan else ""

        answer: dict[str, Any] = {}
        return self._writing(values, write) | answer

    def _undo(self, values: Values) -> dict[str, Any]:
        if not self._host.tagging.busy:
            self._host.tagging.words = ""

        def write() -> str:
            return undo(self._last_step(values)[0], DatasetSettings.pick(values).caption_suffixes)

        return self._writing(values, write) | {"tagging": ""}

    def _writing(self, values: Values, write: Callable[[], str]) -> dict[str, Any]:
        words = markup.attempt(lambda: markup.message(write(), "done"), values.get("data"))
        self._library.wrote()
        return {"edited": words, "revision": str(self._library.revision)}

    def _tag(self, values: Values) -> dict[str, Any]:
        def work(watch: Watcher) -> str:
            settings = TaggerSettings.pick(values)
            if settings.tagger not in TAGGERS and not self._host.may_read(typed_path(settings.tagger)):
                raise TagloomError("This webui can be reached from other machines, so name one of the WD v3 taggers.")
            self._library.forget(pictures=False)
            try:
                with self._host.lending_gpu():
                    return markup.within(
                        values.get("data"), tag_images(self._library.shelf(values).dataset, settings, watch)
                    )
            finally:
                self._library.wrote()

        try:
            self._host.tagging.start(work)
        except TagloomError as error:
            return self._status(values) | {"edited": markup.message(str(error), "error")}
        return self._status(values) | {"edited": ""}

    def _stop(self, values: Values) -> dict[str, Any]:
        self._host.tagging.stop()
        return self._status(values)

    def _status(self, _: Values) -> dict[str, Any]:
        chore = self._host.tagging
        bar = markup.bar(chore.share) if chore.busy else ""
        return {
            "tagging": bar + markup.message(chore.words, chore.kind),
            "tag": gr.update(interactive=not chore.busy),
            "stop_tagging": gr.update(interactive=chore.busy),
            "revision": str(self._library.revision),
        }
