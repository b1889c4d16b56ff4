"""The keys of config.json that change nothing, beyond rounding, in a family that does not read them."""

import re

_NAMES = """
architectures id2label label2id num_labels name_or_path init_class tokenizer_class finetuning_task task_specific_params
prefix use_cache torchscript tf_legacy_loss tie_encoder_decoder chunk_size_feed_forward cross_attention_hidden_size
gradient_checkpointing directionality n_ctx n_special predict_special_tokens reorder_and_upcast_attn pretraining_tp
is_llama_config max_window_layers sliding_window attn_implementation use_bfloat16 seq_length ignore_index num_choices
scale_qk_coeff num_partitions dpo_config immediate_clear_past_key_value use_dualpipev use_last_token_for_generation
bad_words_ids do_sample early_stopping max_length min_length num_beams num_beam_groups num_return_sequences temperature
top_k top_p typical_p remove_invalid_values sequence_parallel use_fast_layer_norm is_decoder
tie_word_embeddings type_vocab_size rope_scaling_factor sinusoidal_pos_embds qa_dropout tie_weights_
"""
_PATTERNS = re.compile(
    r"^(_|summary_|pooler_|output_|return_|fuse|use_fused_|use_flash_|long_sequence_|tensor_parallel_|unsloth|transformers)"
    r"|(_version|_token_id|dtype|_penalty|_degree|suppress_tokens|ngram_size)$|recompute"
)


def is_inert(key: str) -> bool:
    return key in _NAMES.split() or _PATTERNS.search(key) is not None
