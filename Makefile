PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := ibm-granite/granite-3.1-1b-a400m-instruct

.PHONY: setup test test-real lint demo benchmark
setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "$(PYTHON) is Python %s, and OrcaSAQ needs 3.14 or later. Name another: make PYTHON=python3.15" % sys.version.split()[0] or 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: setup
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-real: setup
	$(BIN)/pytest -q -m real

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

out/granite-fp8/config.json: | setup
	$(BIN)/python -m tools.encode_fp8 $(DEMO_MODEL) out/granite-fp8

demo: setup out/granite-fp8/config.json
	rm -rf out/granite-4bit
	$(BIN)/orcasaq plan out/granite-fp8
	$(BIN)/orcasaq convert out/granite-fp8 -o out/granite-4bit
	$(BIN)/mlx_lm.generate --model out/granite-4bit --prompt "What is the capital of France?" --max-tokens 12

benchmark: setup
	$(BIN)/python -m tools.benchmark out/benchmark --every-width
