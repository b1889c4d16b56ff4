"""The table of model families. A new one is a package here, and its record below."""

from ppdp.models.families import bert, gpt, llama

_DECODERS = gpt.GPT, llama.LLAMA, llama.QWEN2, llama.QWEN3, llama.MISTRAL, llama.ERNIE4_5
_ENCODERS = bert.BERT, bert.ROBERTA, bert.XLM_ROBERTA, bert.DISTILBERT, bert.ERNIE
FAMILIES = {family.name: family for family in (*_DECODERS, *_ENCODERS)}
