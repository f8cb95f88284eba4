"""Nodes that put a trained state to use in the same graph, through the host's own loaders."""

from typing import Any

import folder_paths
from comfy import sd, utils

from ..engine.models.checkpoint import Checkpoint, tensors_within
from ..engine.runs.run import State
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
        path, settings = str(state.run.save_of(state.step)), state.run.settings()
        if settings.mode == "lora":
            return sd.load_lora_for_models(model, clip, utils.load_torch_file(path, safe_load=True), strength, strength)
        trained: Any = _load(path) if state.run.checkpoint().is_whole else (sd.load_diffusion_model(path),)
        model, clip = model.clone(), clip.clone()
        model.add_patches(trained[0].get_key_patches("diffusion_model."), strength, 1 - strength)
        if settings.train_text_encoder:
            patches = trained[1].get_key_patches().items()
            weights = {key: patch for key, patch in patches if not key.endswith((".position_ids", ".logit_scale"))}
            clip.add_patches(weights, strength, 1 - strength)
        return model, clip


class LoadState(Node):
    DESCRIPTION = "Loads the checkpoint that was trained on, with the training applied: all that KSampler needs."
    RETURN_TYPES = ("MODEL", "CLIP", "VAE", "INT", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "VAE", "resolution", "prompt")
    OUTPUT_TOOLTIPS = (
        *ApplyState.OUTPUT_TOOLTIPS,
        "The checkpoint's VAE.",
        "The size that it was trained at.",
        "The first sample prompt, or else the first caption.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": _STATE_INPUT | _STRENGTH}

    def run(self, state: State, strength: float) -> tuple[Any, ...]:
        job = state.run.job()
        checkpoint, replaced = job.checkpoint, job.settings.mode == "full" and strength == 1  # no need to hold two
        path = str(state.run.save_of(state.step)) if replaced else checkpoint.path
        model, clip, vae = _load(path) if checkpoint.is_whole else _load_parts(path, checkpoint)
        if not replaced:
            model, clip = ApplyState().run(state, model, clip, strength)
        return model, clip, vae, job.resolution, job.sample_prompts[0]


def _load(path: str) -> tuple[Any, Any, Any]:
    return sd.load_checkpoint_guess_config(path, embedding_directory=folder_paths.get_folder_paths("embeddings"))[:3]


def _load_parts(path: str, checkpoint: Checkpoint) -> tuple[Any, Any, Any]:
    """Each part may be a file of its own, or lie in the base model's."""

    def weights(part: str) -> dict[str, Any]:
        file, prefix = checkpoint.places[part]
        return tensors_within(file, prefix) if file == checkpoint.path else utils.load_torch_file(file, safe_load=True)

    encoders = [weights(part) for part in checkpoint.places if part.startswith("text_encoder")]
    kind = getattr(sd.CLIPType, checkpoint.family.upper(), sd.CLIPType.STABLE_DIFFUSION)
    return (
        sd.load_diffusion_model(path),
        sd.load_text_encoder_state_dicts(encoders, clip_type=kind),
        sd.VAE(weights("vae")),
    )
