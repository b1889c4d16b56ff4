"""BERT: attention in both directions, LayerNorm after each branch, and a classification head."""

import paddle
from paddle import Tensor, nn

from ppdp.models.attention import Attention
from ppdp.models.context import Context
from ppdp.models.layers import ACTIVATIONS, Head, Mlp
from ppdp.models.norms import LayerNorm
from ppdp.models.spec import ModelSpec
from ppdp.models.transformer import Transformer


class Embeddings(nn.Layer):
    """Word and position, with segment and task where the model has them, summed and normalised."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        a = self.architecture = spec.architecture
        self.word = nn.Embedding(a.vocab_size, a.hidden_size)
        self.position = nn.Embedding(a.first_position + a.max_positions, a.hidden_size)
        self.token_type = nn.Embedding(a.token_types, a.hidden_size) if a.token_types else None
        self.task_type = nn.Embedding(a.task_types, a.hidden_size) if a.task_types else None
        self.norm = LayerNorm(a.hidden_size, a.norm_epsilon)

    def forward(self, tokens: Tensor, ctx: Context) -> Tensor:
        a, summed = self.architecture, self.word(tokens)
        if self.token_type is not None:
            types = paddle.zeros_like(tokens) if ctx.token_types is None else paddle.to_tensor(ctx.token_types)
            summed = summed + self.token_type(types.clip(max=a.token_types - 1))  # some models have one type only
        summed = summed + self.position(ctx.position_ids(tokens, a.first_position))
        if self.task_type is not None:
            summed = summed + self.task_type(paddle.full_like(tokens, a.task_id))
        return ctx.drop(self.norm(summed), a.embedding_dropout, "embeddings")


class Block(nn.Layer):
    """Attention, then an MLP, each added to the residual stream and then normalised."""

    def __init__(self, spec: ModelSpec, site: str) -> None:
        super().__init__()
        a = spec.architecture
        self.site, self.dropout_rate = site, a.hidden_dropout
        self.attended_rate = a.hidden_dropout * a.drops_attention_output
        self.attention = Attention(spec, f"{site}.attention")
        self.attention_norm = LayerNorm(a.hidden_size, a.norm_epsilon)
        self.mlp = Mlp(spec)
        self.mlp_norm = LayerNorm(a.hidden_size, a.norm_epsilon)

    def forward(self, hidden: Tensor, ctx: Context) -> Tensor:
        attended = ctx.drop(self.attention(hidden, ctx), self.attended_rate, f"{self.site}.attention")
        hidden = self.attention_norm(hidden + attended)
        return self.mlp_norm(hidden + ctx.drop(self.mlp(hidden, ctx), self.dropout_rate, f"{self.site}.mlp"))


class Classifier(Head):
    """BERT's own pooler reads the first position. A mean over the row takes its place."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        a = self.architecture = spec.architecture
        self.pooler = None if spec.pooling else nn.Linear(a.hidden_size, a.hidden_size)
        self.classifier = nn.Linear(a.hidden_size, len(spec.labels or ()))

    def forward(self, features: Tensor, ctx: Context) -> Tensor:
        a = self.architecture
        if self.pooler is not None:
            features = ACTIVATIONS[a.pooler_activation](self.pooler(ctx.drop(features, a.pooler_dropout, "pooler")))
        return self.classifier(ctx.drop(features, a.classifier_dropout, "head"))


def build(spec: ModelSpec) -> Transformer:
    blocks = [Block(spec, f"blocks.{index}") for index in range(spec.architecture.num_layers)]
    return Transformer(spec, Embeddings(spec), blocks, Classifier(spec))
