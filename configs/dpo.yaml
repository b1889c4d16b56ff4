# distilgpt2, tuned privately with LoRA on chosen and rejected answers. Run it from the repository's root.
# The sample rows are made up. They show the format, and are too few to learn much from under noise.
#
# For HH-RLHF, whose two texts share their prompt as a prefix:
#   ppdp train configs/dpo.yaml data.train=hh_rlhf/harmless-base-test.jsonl.gz data.validation=null \
#     train.batch_size=64 train.max_steps=36
recipe: dpo
model:
  name_or_path: distilbert/distilgpt2
  dropout: 0.0
  lora: {rank: 4, alpha: 16}  # the reference is the base weights, so there is no second copy
data:
  train: examples/dpo/made_up_train.jsonl
  validation: examples/dpo/made_up_validation.jsonl
  max_seq_len: 128
dpo:
  beta: 0.1
privacy:
  target_epsilon: 8
  delta: 1e-5
  max_grad_norm: 1.0
optimizer:
  learning_rate: 1e-3
  schedule: linear
train:
  batch_size: 8  # pairs; on real data, as large as time allows: the noise is divided by it
  micro_batch_size: 4
  max_steps: 4
  eval_steps: 4
  output_dir: out/dpo
