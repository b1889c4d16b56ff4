"""Layout-free checkpoints: saving, loading any slice, and merging. docs/checkpoint-format.md has the format."""
