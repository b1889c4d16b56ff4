"""The config.json of BERT and its variants, which Hugging Face and PaddleNLP write nearly alike."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from ppdp.errors import ModelError
from ppdp.models.formats import config_file as terms
from ppdp.models.formats.config_file import Count, Format, Rate

if TYPE_CHECKING:
    from ppdp.models.spec import ModelSpec

DISTILLED: dict[str, Any] = {
    "token_types": 0,
    "norm_epsilon": 1e-12,
    "drops_attention_output": False,
    "pooler_activation": "relu",
}
_CLASSES = {"bert": "Bert", "ernie": "Ernie", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_PADDLES_EPSILON = 1e-12
_Types = Annotated[int, Field(ge=0, le=2**16)]


class BertFile(terms.ConfigFile):
    """As either library writes it."""

    implemented: ClassVar = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "is_causal": False,
        "sliding_window": None,
        "pool_act": "tanh",
        "fuse": False,
    }

    vocab_size: Count = 30522
    token_types: _Types = Field(2, alias="type_vocab_size")
    activation: terms.Activation = Field("gelu", alias="hidden_act")
    norm_epsilon: terms.LayerNormEpsilon = Field(1e-12, alias="layer_norm_eps")
    embedding_dropout: Rate = Field(0.1, alias="hidden_dropout_prob")
    attention_dropout: Rate = Field(0.1, alias="attention_probs_dropout_prob")
    hidden_dropout: Rate = Field(0.1, alias="hidden_dropout_prob")
    classifier_dropout: Rate = Field(0.1, validation_alias=AliasChoices("classifier_dropout", "hidden_dropout_prob"))

    def saved_by_paddlenlp(self, tensor_names: Collection[str]) -> bool:
        return any(".self_attn." in name for name in tensor_names)


class ErnieFile(BertFile):
    """ERNIE 1.0 to 3.0. PaddleNLP's, known by `pool_act`, pays no heed to `layer_norm_eps`."""

    use_task_id: bool = False
    task_types: _Types = Field(3, alias="task_type_vocab_size")
    task_id: _Types = 0
    paddlenlp_mark: Any = Field(None, validation_alias=AliasChoices("pool_act", "init_class"))

    def derived(self) -> dict[str, Any]:
        if self.use_task_id and self.task_id >= self.task_types:
            raise ValueError("task_id should be below task_type_vocab_size")
        tasks: dict[str, Any] = {} if self.use_task_id else {"task_types": 0, "task_id": 0}
        return tasks | ({"norm_epsilon": _PADDLES_EPSILON} if self.paddlenlp_mark else {})


class RobertaFile(BertFile):
    """RoBERTa and XLM-R, as transformers writes them. Their positions count on from the padding id."""

    vocab_size: Count = 50265
    pad_token_id: terms.TokenIds = Field([1])

    def derived(self) -> dict[str, Any]:
        first = next(iter(self.pad_token_id), -1) + 1
        positions = {"first_position": first, "max_positions": self.max_positions - first}
        return {**positions, "pooler_dropout": self.classifier_dropout}


class DistilBertFile(BertFile):
    """As transformers writes it."""

    hidden_size: Count = Field(768, validation_alias=AliasChoices("hidden_size", "dim"))
    num_layers: Count = Field(6, validation_alias=AliasChoices("num_hidden_layers", "n_layers"))
    num_heads: Count = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_heads"))
    intermediate_size: Count = Field(3072, alias="hidden_dim")
    activation: terms.Activation = "gelu"
    embedding_dropout: Rate = Field(0.1, alias="dropout")
    attention_dropout: Rate = 0.1
    hidden_dropout: Rate = Field(0.1, alias="dropout")
    classifier_dropout: Rate = Field(0.2, alias="seq_classif_dropout")

    def derived(self) -> dict[str, Any]:
        return DISTILLED


def write_config(spec: "ModelSpec", format: Format) -> dict[str, Any]:
    a, ernie = spec.architecture, spec.family == "ernie"
    if format == "paddlenlp":
        terms.refuse_paddlenlp(
            {
                "its encoders lack the tanh form of GELU": a.activation == "gelu_tanh",
                "its ERNIE has a LayerNorm epsilon of 1e-12 only": ernie and a.norm_epsilon != _PADDLES_EPSILON,
            }
        )
    elif a.task_id or not a.token_types:
        raise ModelError("transformers needs token types and a task_id of 0. Export with --format paddlenlp.")
    tasks = {"use_task_id": a.task_types > 0, "task_type_vocab_size": a.task_types, "task_id": a.task_id}
    return {
        "model_type": spec.family,
        "architectures": [f"{_CLASSES[spec.family]}ForSequenceClassification"],
        **terms.standard_sizes(a),
        "type_vocab_size": a.token_types,
        "hidden_act": terms.activation_name(a.activation),
        "layer_norm_eps": a.norm_epsilon,
        "hidden_dropout_prob": a.hidden_dropout,
        "attention_probs_dropout_prob": a.attention_dropout,
        "classifier_dropout": a.classifier_dropout,
        "pad_token_id": a.pad_id or 0,
        **(tasks if ernie else {}),
    }


def write_roberta(spec: "ModelSpec", format: Format) -> dict[str, Any]:
    a = spec.architecture
    positions = {"max_position_embeddings": a.first_position + a.max_positions, "pad_token_id": a.first_position - 1}
    return write_config(spec, format) | positions


def write_distilbert(spec: "ModelSpec", format: Format) -> dict[str, Any]:
    a = spec.architecture
    return {
        "model_type": "distilbert",
        "architectures": ["DistilBertForSequenceClassification"],
        "dim": a.hidden_size,
        "n_layers": a.num_layers,
        "n_heads": a.num_heads,
        "hidden_dim": a.intermediate_size,
        "max_position_embeddings": a.max_positions,
        "activation": terms.activation_name(a.activation),
        "dropout": a.hidden_dropout,
        "attention_dropout": a.attention_dropout,
        "seq_classif_dropout": a.classifier_dropout,
        "pad_token_id": a.pad_id or 0,
    }
