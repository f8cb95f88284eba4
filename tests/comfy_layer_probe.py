"""A node for the tests alone. It writes down the weight that a linear layer of a CLIP computes with."""

import torch
from safetensors.torch import save_file


class LayerProbe:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"clip": ("CLIP", {}), "layer": ("STRING", {}), "found": ("STRING", {})}}

    def run(self, clip, layer, found):
        linear = clip.cond_stage_model.get_submodule(layer)
        save_file({"weight": linear(torch.eye(linear.in_features)[:8]).T.contiguous()}, found)
        return ()


NODE_CLASS_MAPPINGS = {"LayerProbe": LayerProbe}
