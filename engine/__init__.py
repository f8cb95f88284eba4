"""Everything Tagloom does. Knows no host and no Gradio."""
