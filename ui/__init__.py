"""The Gradio tab, for A1111, Forge and on its own."""
