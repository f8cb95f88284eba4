"""The flow-matching transformers: FLUX.1 and Anima."""
