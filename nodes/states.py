"""Nodes that put a trained state to use in the same graph."""

from typing import Any

from ..engine.runs.state import State
from .inputs import STATE, Inputs, Node

_STATE_INPUT: Inputs = {"state": (STATE, {"tooltip": "From Train Step."})}
_STRENGTH: Inputs = {
    "strength": ("FLOAT", {"default": 1.0, "min": -4, "max": 4, "step": 0.05, "tooltip": "0 gives the base model."})
}


class ApplyState(Node):
    DESCRIPTION = "Applies what was trained to a model and a CLIP of the same kind, for KSampler."
    RETURN_TYPES = ("MODEL", "CLIP")
    OUTPUT_TOOLTIPS = ("The model with the training applied.", "The CLIP, changed if the text encoder was trained.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        base: Inputs = {name: (name.upper(), {"tooltip": "From Load Checkpoint."}) for name in ("model", "clip")}
        return {"required": _STATE_INPUT | base | _STRENGTH}

    def run(self, state: State, model: Any, clip: Any, strength: float) -> tuple[Any, Any]:
        from .host_loading import apply_state

        return apply_state(state, model, clip, strength)


class LoadState(Node):
    DESCRIPTION = "Loads the checkpoint that was trained on, with the training applied: all that KSampler needs."
    RETURN_TYPES = ("MODEL", "CLIP", "VAE", "INT", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "VAE", "resolution", "prompt")
    OUTPUT_TOOLTIPS = (
        *ApplyState.OUTPUT_TOOLTIPS,
        "The VAE that it was trained with.",
        "The size that it was trained at.",
        "The first sample prompt, or else the first caption.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": _STATE_INPUT | _STRENGTH}

    def run(self, state: State, strength: float) -> tuple[Any, ...]:
        from .host_loading import load_state

        return load_state(state, strength)
