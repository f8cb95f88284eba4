"""What a state holds beside its tensors."""

import json
from typing import Any

from ..errors import TagloomError
from .run import Run
from .state import State
from .upgrading import upgraded_details


def read_details(state: State) -> dict[str, Any]:
    if not state.folder.is_dir():
        raise TagloomError(f"{state.folder}: this state is gone. Put it back, or train from the start.")
    try:
        details = dict(json.loads((state.folder / "state.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise damaged(state) from None
    return upgraded_details(details, Run.of(state).events)


def damaged(state: State) -> TagloomError:
    return TagloomError("damaged", "Remove this folder to go on from the state before it.", state.folder)
