"""Llama, and Qwen2 as its variant."""
