"""Low-rank adapters, made of stock linear layers so that clipping and splitting need no rule of their own."""

from paddle import Tensor, nn

from ppdp.models.context import Context
from ppdp.models.spec import Lora


class LoraLinear(nn.Layer):
    """base(x) + scale * up(down(x))."""

    def __init__(self, base: nn.Layer, down: nn.Layer, up: nn.Layer, scale: float = 1.0) -> None:
        super().__init__()
        self.base, self.down, self.up, self.scale = base, down, up, scale

    def forward(self, x: Tensor, adapters: bool = True) -> Tensor:
        output = self.base(x)
        return output + self.up(self.down(x) * self.scale) if adapters else output


def block_linear(inputs: int, outputs: int, bias: bool, lora: Lora | None) -> nn.Layer:
    base = nn.Linear(inputs, outputs, bias_attr=None if bias else False)
    if lora is None:
        return base
    down, up = nn.Linear(inputs, lora.rank, bias_attr=False), nn.Linear(lora.rank, outputs, bias_attr=False)
    return LoraLinear(base, down, up, lora.scale)


def project(layer: nn.Layer, x: Tensor, ctx: Context) -> Tensor:
    """Apply a layer made by `block_linear`, or the parallel layer that has taken its place."""
    return layer(x, ctx.adapters) if isinstance(layer, LoraLinear) else layer(x)
