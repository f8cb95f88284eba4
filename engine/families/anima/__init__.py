"""Anima: a Cosmos transformer, whose text is Qwen3's states read out at T5's tokens."""
