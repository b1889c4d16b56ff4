"""Llama: rotary positions, RMSNorm before each branch, a gated MLP. Its kin differ by options alone."""

from paddle import Tensor, nn

from ppdp.models.context import Context
from ppdp.models.families.llama.rotary import Rotary
from ppdp.models.layers import DecoderHead, PreNormBlock
from ppdp.models.norms import RMSNorm
from ppdp.models.spec import ModelSpec
from ppdp.models.transformer import Transformer


class Embeddings(nn.Layer):
    """Words alone; positions enter in attention."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.word = nn.Embedding(spec.architecture.vocab_size, spec.architecture.hidden_size)

    def forward(self, tokens: Tensor, ctx: Context) -> Tensor:
        return self.word(tokens)


def build(spec: ModelSpec) -> Transformer:
    a = spec.architecture
    embeddings, rotary = Embeddings(spec), Rotary(a)
    blocks = [PreNormBlock(spec, index, RMSNorm, rotary, gated=True) for index in range(a.num_layers)]
    head = DecoderHead(spec, RMSNorm(a.hidden_size, a.norm_epsilon), embeddings.word.weight)
    return Transformer(spec, embeddings, blocks, head)
