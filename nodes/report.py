"""The node that shows what a run has learned."""

from typing import Any

from comfy_execution.graph import ExecutionBlocker

from ..engine.dataset.images.loading import load_pixels
from ..engine.runs.state import State
from ..engine.settings import schema
from ..engine.settings.report import ReportSettings
from .caching import count_losses, rely_on
from .display import Meter, served, showing
from .images import to_tensor
from .inputs import NODE_ID, STATE, Inputs, Node, widget_of


class LearningReport(Node):
    DESCRIPTION = "Measures what each save has learned of each tag, finds wrong tags, and names the best save."
    RETURN_TYPES = ("STRING", "STRING", "IMAGE")
    RETURN_NAMES = ("report", "best_file", "grids")
    OUTPUT_TOOLTIPS = ("The report as text.", "The path of the best save.", "Saves by strengths, for each prompt.")
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        state: Inputs = {"state": (STATE, {"tooltip": "From Train Step."})}
        optional = {name: widget_of(setting) for name, setting in schema(ReportSettings).items()}
        return {"required": state, "optional": optional, "hidden": NODE_ID}

    @classmethod
    def IS_CHANGED(cls, node_id: str | None = None, **_: Any) -> int:
        return count_losses(node_id)

    def run(self, state: State, passes: int = 0, node_id: str | None = None) -> dict[str, Any]:
        from ..engine.report import wording
        from ..engine.report.asking import report_on
        from ..engine.runs.run import Run

        run = Run.of(state)
        report = report_on(run, ReportSettings(passes or None), Meter(node_id).on_the_gpu)
        grids = report.grids(run)
        best = run.save_of(report.best.step)
        rely_on(node_id, best, *grids)
        if grids:
            pictures = to_tensor(load_pixels(str(path)) for path in grids)
        else:
            pictures = ExecutionBlocker(None)
        whole = "\n".join(wording.describe(report))
        summary = [*wording.summary(report), *wording.suspect_lines(report)]
        return showing(
            (whole, str(best), pictures),
            text="\n".join(summary),
            notes=f"The best save is {best.relative_to(run.folder.parents[2])}",
            table=wording.table(report, 5),
            pictures=[served(path, prompt) for path, prompt in grids.items()],
        )
