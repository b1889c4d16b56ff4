"""Fine-tunes a small ERNIE to tell whether a made-up note mentions a symptom. Usage: python SCRIPT [OUT]"""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddlenlp.transformers import ErnieConfig, ErnieForSequenceClassification

import ppdp


def made_up_notes(count, seed):
    """Token ids and labels. Ids below 6 are the symptoms."""
    random = np.random.default_rng(seed)
    ids, labels = random.integers(6, 40, (count, 8)), random.integers(0, 2, count)
    ids[:, 0] = 1
    ids[labels == 1, random.integers(1, 8, labels.sum())] = random.integers(2, 6, labels.sum())
    return ids, labels


paddle.seed(0)
dataset = list(zip(*made_up_notes(4096, seed=0), strict=True))
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
config = ErnieConfig(vocab_size=40, max_position_embeddings=8, initializer_range=0.1, num_labels=2, **sizes)
model = ErnieForSequenceClassification(config)  # or .from_pretrained(NAME)
optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())

model, optimizer, loader = ppdp.make_private(
    model, optimizer, dataset, batch_size=256, micro_batch_size=48, steps=48, target_epsilon=8
)
for batch in loader:
    for ids, labels in batch:
        optimizer.backward(F.cross_entropy(model(ids), labels, reduction="none"))
    optimizer.step()
    optimizer.clear_grad()

model.eval()
test_ids, test_labels = map(paddle.to_tensor, made_up_notes(500, seed=1))
accuracy = float((model(test_ids).argmax(-1) == test_labels).astype("float32").mean())
print(f"accuracy {accuracy:.3f} at epsilon {optimizer.epsilon:.2f}")
model.save_pretrained(sys.argv[1] if len(sys.argv) > 1 else "out/ernie")
