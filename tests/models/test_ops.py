import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppdp.models import ops

small = st.integers(1, 4)


@given(rows=small, length=small, kv_heads=small, group=small, head_dim=small)
def test_splitting_and_merging_heads_equal_transposes(rows, length, kv_heads, group, head_dim):
    fused = np.random.default_rng(0).normal(size=(rows, length, kv_heads, group + 2, head_dim))
    roles = ops.split_heads(paddle.to_tensor(fused.reshape(rows, length, -1)), group, head_dim)
    for role, expected in zip(roles, np.split(fused, [group, group + 1], axis=3), strict=True):
        np.testing.assert_array_equal(role.numpy(), expected.reshape(rows, length, -1, head_dim).swapaxes(1, 2))
        np.testing.assert_array_equal(ops.merge_heads(role).numpy(), expected.reshape(rows, length, -1))


@pytest.mark.parametrize(
    "operation",
    [
        ops.merge_heads,
        lambda x: ops.split_heads(x.reshape([2, 3, 24]), 1, 4)[0],
        lambda x: ops.rotate(x, paddle.full([4, 6], 0.6), paddle.full([4, 6], 0.8)),
        lambda x: ops.add_mask(x, paddle.ones([4, 6])),
        lambda x: ops.rms_normalize(x, 1e-5),
        lambda x: ops.scale_columns(x, paddle.full([6], 2.0)),
    ],
)
def test_backward_leaves_its_incoming_gradient_alone(operation):
    x, captured = paddle.to_tensor(np.ones((2, 3, 4, 6), np.float32), stop_gradient=False), []
    shared = x * 2
    other_branch, output = shared.sum(), operation(shared)
    output.register_hook(lambda gradient: captured.append(gradient.detach()))
    ((output * 3).sum() + other_branch).backward()
    np.testing.assert_array_equal(captured[0].numpy(), np.full(output.shape, 3))
