"""The tab's layout."""

from pathlib import Path

import gradio as gr

from .captions_panel import CaptionsPanel
from .host import Host
from .train_panel import TrainPanel
from .widgets import Form


def build_tab(host: Host) -> gr.Blocks:
    form = Form()
    style = Path(__file__).with_name("tab.css").read_text(encoding="utf-8")
    with gr.Blocks(title="Tagloom", analytics_enabled=False) as blocks:
        # Inline, because a webui ignores a tab's `css` and Gradio 6 has dropped it.
        gr.HTML(f"<style>{style}</style><h2>1. See what the model will be taught</h2>")
        CaptionsPanel(host, form)
        gr.HTML("<h2>2. Train</h2>")
        TrainPanel(host, form)
    return blocks
