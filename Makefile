PYTHON ?= python3
BIN = .venv/bin
DEMO := out/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test benchmark peers

# A private run spends its budget once, so each demo gets a folder of its own.
demo: .venv/has-cpu
	$(BIN)/python -m paddle.distributed.launch --nproc_per_node 2 --log_level ERROR --log_dir $(DEMO)-launcher \
		examples/gpt3/run_pretrain.py train.output_dir=$(DEMO)
	$(BIN)/python tools/merge_checkpoint.py $(DEMO) $(DEMO)-model

test: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadfile

benchmark: peers | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[cpu,benchmarks]"
	$(BIN)/python -m benchmarks.speed --peers-python .venv-peers/bin/python

peers: .venv-peers/ready

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-cpu: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[cpu]"
	touch $@

.venv/has-dev: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[cpu,dev]"
	touch $@ .venv/has-cpu

.venv-peers/ready: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r $<
	touch $@
