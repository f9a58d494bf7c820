PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --constraint constraints.txt
IN_PARALLEL := --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: serve extract tune test test-slow test-lowest lint bench gpu gpu-kit

# make serve ARGS="Qwen/Qwen3-4B --port 9000"
serve: .venv/.installed
	$(BIN)/formwork serve $(ARGS)

# make extract ARGS="scans/ --schema schema.json --output table.xlsx"
extract: ARGS ?= examples/invoices --schema examples/invoice.schema.json --output invoices.csv
extract: .venv/.installed-with-ocr
	$(BIN)/formwork extract $(ARGS)

# make tune ARGS="--examples labels.csv --schema schema.json --output tuned"
tune: ARGS ?= --examples examples/order.labels.csv --schema examples/order.schema.json --output tuned --minutes 5
tune: .venv/.installed-with-tune
	$(BIN)/formwork tune $(ARGS)

test: .venv/.installed-for-tests
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest -m "not alone and not slow" $(IN_PARALLEL)
	$(BIN)/pytest -m alone tests/server/cluster
endif

test-slow: .venv/.installed-for-tests
	$(BIN)/pytest -m slow $(IN_PARALLEL)

# The lowest versions that pyproject.toml allows, but for torch: another build of it takes gigabytes.
# The newer huggingface_hub beneath them registers a pytest plugin that the lowest one lacks.
test-lowest: .venv/.installed-for-tests
	rm -rf .venv/lowest
	$(BIN)/python -m tests.release.lowest > .venv/lowest.txt
	$(BIN)/pip install --quiet --no-warn-conflicts --target .venv/lowest --requirement .venv/lowest.txt
	PYTHONPATH=.venv/lowest $(BIN)/pytest $(IN_PARALLEL) -p no:huggingface_hub \
		tests/release/test_past_releases.py tests/library \
		tests/server/extraction tests/server/cli/test_extract.py tests/server/media tests/server/documents \
		tests/server/api/test_chat.py tests/grammar/schema/test_keywords.py \
		tests/engine/weights/test_gguf.py tests/engine/test_real_model.py

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench PEER="llama.cpp/llama-server ik_llama.cpp/llama-server" GGUF=path/to/model.gguf [ARGS="workload.jsonl ... --busy"]
bench: .venv/.installed
	$(if $(and $(PEER),$(GGUF)),,$(error Give PEER=path/to/llama-server and GGUF=path/to/model.gguf: see docs/performance.md))
	$(BIN)/python -m benchmarks.peer $(addprefix --peer ,$(PEER)) --gguf $(GGUF) $(ARGS)

# make gpu [ARGS="bench serve tests"]
gpu: .venv/.installed-for-tests
	$(BIN)/python -m benchmarks.gpu.stages $(ARGS)

# The same checks, for a machine with no network: see docs/gpu.md.
gpu-kit: .venv/.installed-for-tests
	$(BIN)/python -m benchmarks.gpu.kit

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: name one, as in make serve PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.installed-with-ocr: .venv/.installed
	$(PIP) --editable '.[ocr]'
	touch $@

.venv/.installed-with-tune: .venv/.installed
	$(PIP) --editable '.[ocr,tune]'
	touch $@

.venv/.installed-for-tests: .venv/.installed
	$(PIP) --editable '.[test,cluster,ocr,tune]'
	touch $@
