"""The two norms, on the kernels that suit the device."""

from paddle import Tensor, nn

from ppdp.kernels.plain import layer_norm, rms_norm


class LayerNorm(nn.LayerNorm):
    """Over the last axis."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__(size, epsilon)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.epsilon)


class RMSNorm(nn.Layer):
    """`x` over its root mean square along the last axis, times a weight."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = self.create_parameter([size], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon)
