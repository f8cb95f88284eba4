"""Captioning images with a WD tagger."""
