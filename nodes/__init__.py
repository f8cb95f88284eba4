"""The ComfyUI nodes. Saved workflows hold these IDs, and each node's widget values by position: only append.

A node imports what only its work needs when it runs, since every start of ComfyUI waits for this package.
"""

from server import PromptServer

from . import captions, loading, previews, recipes, report, settings, states, tagging, training, wiring

_NODES = {
    "Load Captions": loading.LoadCaptions,
    "Captions From Images": loading.CaptionsFromImages,
    "Join Captions": loading.JoinCaptions,
    "Shuffle Tags": captions.ShuffleTags,
    "Weighted Shuffle": captions.WeightedShuffle,
    "Token Truncate": captions.TokenTruncate,
    "Caption Variants": captions.CaptionVariantsNode,
    "Tag Rules": captions.TagRulesNode,
    "Tag Dropout": captions.TagDropoutNode,
    "Caption Dropout": captions.CaptionDropoutNode,
    "Preview Captions": previews.PreviewCaptions,
    "Tag Exposure": previews.TagExposure,
    "Train Step": training.TrainStep,
    "Train Settings": settings.TrainSettingsNode,
    "LoRA Settings": settings.LoraSettingsNode,
    "Optimizer Settings": settings.OptimizerSettingsNode,
    "Loss Settings": settings.LossSettingsNode,
    "Sample Settings": settings.SampleSettingsNode,
    "FLUX and Anima Settings": settings.FlowSettingsNode,
    "Schedule Settings": settings.ScheduleSettingsNode,
    "Network Settings": settings.NetworkSettingsNode,
    "Image Size Settings": settings.BucketSettingsNode,
    "Noise Settings": settings.NoiseSettingsNode,
    "Load Recipe": recipes.LoadRecipe,
    "Tag Images": tagging.TagImages,
    "Learning Report": report.LearningReport,
    "Apply State": states.ApplyState,
    "Load State": states.LoadState,
}
NODE_DISPLAY_NAME_MAPPINGS = {"Tagloom" + name.replace(" ", ""): name for name in _NODES}
NODE_CLASS_MAPPINGS = {node_id: _NODES[name] for node_id, name in NODE_DISPLAY_NAME_MAPPINGS.items()}
NODE_DISPLAY_NAME_MAPPINGS["TagloomFLUXandAnimaSettings"] = "Model Part Settings"  # it serves more families than its ID
PromptServer.instance.add_on_prompt_handler(wiring.note_tokenizers)
