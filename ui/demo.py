"""The demo's button. Its settings go into the form where they are seen, and leave it when the model is changed."""

from typing import Any

from ..engine.demo.dataset import SETTINGS as DEMO_SETTINGS
from ..engine.errors import TagloomError
from . import markup
from .library import Library, Values
from .widgets import Form, in_turn

_SETTINGS = DEMO_SETTINGS | {"preset": "none", "save_every": 50}


def wire_demo(library: Library, form: Form, *after_loading: dict[str, Any]) -> None:
    own = form.showing(_SETTINGS)
    usual = {name: form[name].value for name in own}
    model = str(library.host.demo_model)

    def enter(_: Values) -> dict[str, Any]:
        try:
            library.write_demo()
        except (TagloomError, OSError) as error:
            return {"data": "", "report": markup.message(str(error), "error")}
        return own | {"data": str(library.host.demo_data), "model": model, "in_demo": "yes"}

    def leave(values: Values) -> dict[str, Any]:
        if not values.get("in_demo") or values.get("model") == model:
            return {}
        untouched = (name for name in own if values.get(name) == own[name])
        return {name: "" if usual[name] is None else usual[name] for name in untouched} | {"in_demo": ""}

    waiting = form.call(lambda _: {"report": markup.message("Drawing the demo…")}, [], "report")
    entering = form.call(enter, [], " ".join([*own, "data model in_demo report"]))
    in_turn(form["demo"].click(**waiting), entering, *after_loading)
    form.on_change(["model"], form.call(leave, [*own, "model", "in_demo"], " ".join([*own, "in_demo"])))
