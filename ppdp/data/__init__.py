"""From files to micro-batches: readers, tokenizers, the token store and batching. Nothing here samples units."""
