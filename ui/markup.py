"""The tab's HTML. Users' text is escaped here, and nowhere else is any HTML written around it."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from PIL import Image

from ..engine.dataset.exposure import RARELY, TagExposure
from ..engine.dataset.views import LEGEND, Chip, Shown, data_url, thumbnail
from ..engine.errors import TagloomError
from ..engine.files import typed_path
from ..engine.phrases import quantity
from ..engine.report.report import best_step
from ..engine.runs.account import Account, prompt_of
from ..engine.runs.charts import HEIGHT, WIDTH, loss_chart
from ..engine.settings import SETTINGS

_MOST_ROUNDS = 24
_LISTS = (".toml", ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml")
_SETTING_NAMES = re.compile(rf"(?<![^\s(])(?:{'|'.join(name for name in SETTINGS if '_' in name)})(?=[,.:]?(?:\s|$))")


def message(text: str, kind: str = "note") -> str:
    if kind in ("error", "warning", "done"):
        text = with_labels(text)
    return f'<div class="tagloom-{kind}">{escape(text)}</div>' if text else ""


def with_labels(text: str) -> str:
    """Settings go by the names on their controls."""
    return _SETTING_NAMES.sub(lambda found: f"“{SETTINGS[found[0]].label}”", text)


def within(data: object, text: str) -> str:
    """With the dataset's files named from its folder on."""
    if not data:
        return text
    path = typed_path(str(data))
    root = path.parent if path.suffix.lower() in _LISTS else path
    return text.replace(os.path.join(root, ""), "")


def attempt(render: Callable[[], str], data: object = None) -> str:
    try:
        return render()
    except (TagloomError, OSError) as error:
        return message(within(data, str(error)), "error")


def folded(title: str, html: str) -> str:
    if html:
        return f"<details><summary>{escape(title)}</summary>{html}</details>"
    return ""


def bar(share: float, kind: str = "") -> str:
    return f'<div class="tagloom-bar"><div class="tagloom-{kind}" style="width:{100 * share:.1f}%"></div></div>'


def shares(rows: Iterable[tuple[str, float, str]], rare: float = 0) -> str:
    """A bar chart, from each row's name, share and figures."""
    return "".join(
        f'<div class="tagloom-share"><span>{escape(name)}</span>{bar(share, "rare" if share < rare else "")}'
        f"<small>{escape(facts)}</small></div>"
        for name, share, facts in rows
    )


def exposure(tags: Iterable[TagExposure], counted: bool = False) -> str:
    def facts(tag: TagExposure) -> str:
        place = f" · place {tag.mean_position:.1f}" if tag.mean_position else ""
        if counted:
            return f"{tag.seen:.0%}{place} · {quantity(tag.images, 'image')}"
        return f"{tag.seen:.0%}{place}"

    return shares(((tag.tag, tag.seen, facts(tag)) for tag in tags), RARELY)


def chips(pieces: Iterable[Chip]) -> str:
    def chip(text: str, kind: str, weight: str) -> str:
        factor = f"<small> ×{weight}</small>" if weight else ""
        return f'<span class="tagloom-chip tagloom-{kind}">{escape(text)}{factor}</span>'

    return "".join(chip(*piece) for piece in pieces)


def head(image: Image.Image | None, title: str) -> str:
    legend = chips(Chip(name, kind, "") for kind, name in LEGEND.items())
    return f'<div class="tagloom-head">{picture(image) if image else ""}<div>{message(title)}{legend}</div></div>'


def picture(image: Image.Image) -> str:
    return f'<img class="tagloom-picture" alt="" src="{data_url(image)}">'


def draw(shown: Shown) -> str:
    pieces = f'<div title="{escape(shown.caption)}">{chips(shown.chips)}</div>'
    return f'<div class="tagloom-draw">{pieces}{bar(shown.fill)}<small>{shown.facts}</small></div>'


def curves(account: Account) -> str:
    chart = loss_chart(account.chain())
    lines = "".join(
        f'<polyline points="{" ".join(f"{x},{y}" for x, y in line)}" stroke="{colour}" stroke-width="{width**2 / 2}"/>'
        for line, colour, width in chart.lines
    )
    words = "".join(f'<text x="{x}" y="{y}" fill="{colour}">{text}</text>' for (x, y), text, colour in chart.words)
    if lines:
        return f'<svg class="tagloom-chart" viewBox="0 0 {WIDTH} {HEIGHT}">{lines}{words}</svg>'
    return ""


def samples(account: Account) -> str:
    """A column for each step, the newest first, so that one prompt's pictures stand in a row."""
    rounds = account.samples()
    best = best_step(account)
    spaced = list(rounds)[:: len(rounds) // _MOST_ROUNDS + 1]
    steps = [step for step in reversed(rounds) if step in (*spaced, best, max(rounds))]

    def column(step: int, paths: list[Path]) -> str:
        title = f"Step {step}"
        if step == best:
            title += " · best"
        elif step in account.saves:
            title += " · saved"
        return f"<div><small>{title}</small>{''.join(figure(path, prompt_of(path), 320) for path in paths)}</div>"

    columns = "".join(column(step, rounds[step]) for step in steps)
    return f'<div class="tagloom-samples">{columns}</div>' if columns else ""


def figure(path: Path, title: str, side: int) -> str:
    image = f'<img alt="" src="{data_url(thumbnail(str(path), side))}">'
    return f'<figure class="tagloom-figure" title="{escape(title)}">{image}<small>{escape(title)}</small></figure>'


def figures(pictures: Mapping[Path, str], side: int) -> str:
    return f'<div class="tagloom-figures">{"".join(figure(*pair, side) for pair in pictures.items())}</div>'


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row holds the titles."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f'<table class="tagloom-grid">{row("th", rows[0])}{"".join(row("td", cells) for cells in rows[1:])}</table>'


def beside(*parts: str) -> str:
    return f'<div class="tagloom-beside">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def heading(text: str) -> str:
    return f"<h3>{escape(text)}</h3>"
