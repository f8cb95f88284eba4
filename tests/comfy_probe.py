"""A node for the tests alone. It writes down what the host makes of an image, a prompt and a timestep."""

import torch
from comfy import sample, samplers
from safetensors.torch import load_file, save_file


class Probe:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        kinds = {"model": "MODEL", "text": "CONDITIONING", "vae": "VAE", "given": "STRING", "found": "STRING"}
        return {"required": {name: (kind, {}) for name, kind in kinds.items()}}

    def run(self, model, text, vae, given, found):
        inputs = load_file(given)
        latents = vae.encode(inputs["pixels"])
        sigmas = torch.tensor([model.get_model_object("model_sampling").sigma(inputs["time"]), 0])
        euler = samplers.sampler_object("euler")
        denoised = sample.sample_custom(
            model, inputs["noise"], 1, euler, sigmas, text, text, latents, disable_pbar=True
        )
        scaled = model.model.process_latent_in
        results = {"latents": scaled(latents), "denoised": scaled(denoised), "states": text[0][0]}
        results["pooled"] = text[0][1]["pooled_output"]
        save_file({name: tensor.float().contiguous() for name, tensor in results.items()}, found)
        return ()


NODE_CLASS_MAPPINGS = {"Probe": Probe}
