"""Krea 2: one stream, whose text is fused from twelve layers of Qwen3-VL."""
