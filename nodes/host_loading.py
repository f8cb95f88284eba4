"""A trained state as a MODEL, a CLIP and a VAE, through the host's own loaders.

The host maps the files that it loads for as long as it caches them. Windows then lets no one replace such a file or
rename its folder, so the host is given no file of a run.
"""

from typing import Any

import folder_paths
from comfy import sd, utils

from ..engine.errors import TagloomError
from ..engine.families.checkpoint import Checkpoint
from ..engine.families.part import VISION_TOWER
from ..engine.families.table import family_of
from ..engine.runs.delivery import delivered_copy
from ..engine.runs.run import Run
from ..engine.runs.state import State
from ..engine.weights.listing import has_scales, within
from ..engine.weights.reading import read_weights, stored_tensors, with_convolutional_attention
from ..engine.weights.spellings import usual_key
from .wiring import models_folder


def apply_state(state: State, model: Any, clip: Any, strength: float) -> tuple[Any, Any]:
    settings = Run.of(state).settings()
    if not settings.trains_base:
        lora = dict(stored_tensors(Run.of(state).save_of(state.step)))
        return sd.load_lora_for_models(model, clip, lora, strength, strength)
    path = _listed_fine_tune(state)
    if family_of(Run.of(state).checkpoint()).is_whole:
        trained: Any = _load(path)
    else:
        trained = (sd.load_diffusion_model(path),)
    model = model.clone()
    clip = clip.clone()
    model.add_patches(trained[0].get_key_patches("diffusion_model."), strength, 1 - strength)
    if settings.train_text_encoder:
        patches = trained[1].get_key_patches().items()
        weights = {key: patch for key, patch in patches if not key.endswith((".position_ids", ".logit_scale"))}
        clip.add_patches(weights, strength, 1 - strength)
    return model, clip


def load_state(state: State, strength: float) -> tuple[Any, ...]:
    job = Run.of(state).job()
    if job.settings.trains_base and strength == 1:  # no need to hold two models
        model, clip, vae = _load_fine_tune(_listed_fine_tune(state), job.checkpoint)
    else:
        model, clip, vae = _load_base(job.checkpoint)
        model, clip = apply_state(state, model, clip, strength)
    return model, clip, vae, job.resolution, job.sample_prompts[0].text


def _listed_fine_tune(state: State) -> str:
    """The copy that Train Step has put in the host's list. It is too large to be read into RAM instead."""
    run = Run.of(state)
    return str(delivered_copy(run.save_of(state.step), models_folder(run), run.folder.name))


def _load(path: str, with_vae: bool = False) -> tuple[Any, Any, Any]:
    embeddings = folder_paths.get_folder_paths("embeddings")
    return sd.load_checkpoint_guess_config(path, output_vae=with_vae, embedding_directory=embeddings)[:3]


def _load_fine_tune(path: str, checkpoint: Checkpoint) -> tuple[Any, Any, Any]:
    if family_of(checkpoint).is_whole:
        return _load(path, with_vae=True)
    return sd.load_diffusion_model(path), _load_clip(checkpoint), _load_vae(checkpoint)


def _load_base(checkpoint: Checkpoint) -> tuple[Any, Any, Any]:
    if family_of(checkpoint).is_whole:
        model, clip, _ = _load(checkpoint.path)
        return model, clip, _load_vae(checkpoint)
    return _load_transformer(checkpoint), _load_clip(checkpoint), _load_vae(checkpoint)


def _load_transformer(checkpoint: Checkpoint) -> Any:
    weights = family_of(checkpoint).weights(checkpoint, "transformer")
    if "x_embedder.weight" in weights and has_scales(weights):  # the host drops scales as it renames diffusers' keys
        return sd.load_diffusion_model_state_dict(read_weights(weights))
    return sd.load_diffusion_model(checkpoint.path)


def _load_vae(checkpoint: Checkpoint) -> Any:
    """By Tagloom's reader, since the host knows fewer spellings of a VAE's keys."""
    return sd.VAE(with_convolutional_attention(read_weights(family_of(checkpoint).weights(checkpoint, "vae"))))


def _load_clip(checkpoint: Checkpoint) -> Any:
    encoders = [_text_encoder(checkpoint, part) for part in checkpoint.places if part.startswith("text_encoder")]
    family = family_of(checkpoint)
    if not (kind := getattr(sd.CLIPType, family.host_clip_type, None)):
        raise TagloomError(f"This ComfyUI cannot draw with {family.title}", "Update it.")
    embeddings = folder_paths.get_folder_paths("embeddings")
    return sd.load_text_encoder_state_dicts(encoders, embedding_directory=embeddings, clip_type=kind)


def _text_encoder(checkpoint: Checkpoint, part: str) -> dict[str, Any]:
    """As the host's own loader would pass it on, still in 8 bits. It may lie in a file with other parts."""
    file, prefix = checkpoint.places[part]
    own_prefix = family_of(checkpoint).parts(checkpoint)[part].host_prefix
    tensors, metadata = utils.load_torch_file(file, safe_load=True, return_metadata=True)
    if hasattr(utils, "convert_old_quants"):  # hosts without it read the older scales as they are
        outer_prefix = prefix.removesuffix("language_model.").removesuffix(own_prefix)
        tensors, _ = utils.convert_old_quants(tensors, outer_prefix, metadata=metadata)
        # Again, since metadata on one part of a file makes it skip the older scales of another.
        tensors, _ = utils.convert_old_quants(tensors, outer_prefix, metadata={})
    own = within(tensors, prefix)
    if family_of(checkpoint).parts(checkpoint)[part].sees:  # the host knows it by its vision tower
        own |= {key[key.index(VISION_TOWER) :]: tensor for key, tensor in tensors.items() if VISION_TOWER in key}
    return {own_prefix + usual_key(key): tensor for key, tensor in own.items()}
