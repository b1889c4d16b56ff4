"""GPT: learned positions, and LayerNorm before each branch."""

from paddle import Tensor, nn

from ppdp.models.context import Context
from ppdp.models.layers import DecoderHead, PreNormBlock
from ppdp.models.norms import LayerNorm
from ppdp.models.spec import ModelSpec
from ppdp.models.transformer import Transformer


class Embeddings(nn.Layer):
    """Word plus position."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        a = spec.architecture
        self.dropout_rate = a.embedding_dropout
        self.word = nn.Embedding(a.vocab_size, a.hidden_size)
        self.position = nn.Embedding(a.max_positions, a.hidden_size)

    def forward(self, tokens: Tensor, ctx: Context) -> Tensor:
        return ctx.drop(self.word(tokens) + self.position(ctx.position_ids(tokens)), self.dropout_rate, "embeddings")


def build(spec: ModelSpec) -> Transformer:
    a = spec.architecture
    embeddings = Embeddings(spec)
    blocks = [PreNormBlock(spec, index, LayerNorm) for index in range(a.num_layers)]
    head = DecoderHead(spec, LayerNorm(a.hidden_size, a.norm_epsilon), embeddings.word.weight)
    return Transformer(spec, embeddings, blocks, head)
