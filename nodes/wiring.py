"""Tells the caption nodes of a queued graph which kind of model they lead to, so that previews count its tokens."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import folder_paths

from ..engine.errors import TagloomError
from ..engine.settings.tokenizers import DEFAULT_TOKENIZER

if TYPE_CHECKING:
    from ..engine.runs.run import Run

# An input, and not a look at the graph while running: the host's cache must see a change of the model.
EXPECTED: Any = {"expected_tokenizer": "STRING"}
MODEL_FOLDERS = ("checkpoints", "diffusion_models")
_SOURCES = ("TagloomLoadCaptions", "TagloomCaptionsFromImages", "TagloomLoadRecipe")


def checkpoint_path(name: str) -> str:
    listed = folder_paths.get_full_path(MODEL_FOLDERS[0], name)
    return listed or folder_paths.get_full_path_or_raise(MODEL_FOLDERS[1], name)


def models_folder(run: "Run") -> Path:
    """Where the host lists models such as this run's."""
    from ..engine.families.table import family_of

    kind = "loras"
    if run.settings().trains_base:
        kind = "diffusion_models"
        if family_of(run.checkpoint()).is_whole:
            kind = "checkpoints"
    # diffusion_models is listed first under its old name.
    return min(map(Path, folder_paths.get_folder_paths(kind)), key=lambda folder: folder.name == "unet")


def part_paths() -> list[str]:
    """Of the host's text encoders and VAEs."""
    listed = ((kind, name) for kind in ("text_encoders", "vae") for name in folder_paths.get_filename_list(kind))
    return [path for kind, name in listed if (path := folder_paths.get_full_path(kind, name))]


def note_tokenizers(request: dict[str, Any]) -> dict[str, Any]:
    """Captions that lead to models of both kinds, or to none, are counted as for SD."""
    from ..engine.model_files.finder import tokenizer_of

    graph = request.get("prompt", {})
    found = defaultdict(set)
    for node in graph.values():
        if node.get("class_type") == "TagloomTrainStep" and isinstance(name := node["inputs"].get("checkpoint"), str):
            with suppress(TagloomError, OSError):  # Train Step says what is wrong with it
                tokenizer = tokenizer_of(checkpoint_path(name))
                for earlier in _leading_to(graph, node):
                    found[earlier].add(tokenizer)
    for node_id, node in graph.items():
        if node.get("class_type") in _SOURCES:
            tokenizer = DEFAULT_TOKENIZER
            if len(found[node_id]) == 1:
                tokenizer = found[node_id].pop()
            node["inputs"] |= dict.fromkeys(EXPECTED, tokenizer)
    return request


def _leading_to(graph: dict[str, Any], node: dict[str, Any]) -> set[str]:
    """The IDs of the nodes that its captions come through."""
    earlier = set()
    waiting = [node]
    while waiting:
        for link in map(waiting.pop().get("inputs", {}).get, ("captions", "more")):
            if isinstance(link, list) and link[0] in graph and link[0] not in earlier:
                earlier.add(link[0])
                waiting.append(graph[link[0]])
    return earlier
