"""Captions, the recipe that redraws them each epoch, and their tokens."""
