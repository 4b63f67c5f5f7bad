# Each target installs what it needs in this folder. A new Mac's own make and Python are enough.
UV := $(shell command -v uv 2>/dev/null || echo .tools/bin/uv)
BIN := .venv/bin
READY := .venv/.ready
# Each test worker gets one BLAS thread, because more threads than cores run many times slower.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4
# Containers often set this, and then every process compiles transformers and SymPy again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo demo-vlm test test-slow lint docs llama.cpp ollama

setup: $(READY)

demo: $(READY)
	$(BIN)/pmetal grpo --config examples/demo.toml $(ARGS)

demo-vlm: $(READY)
	$(BIN)/pmetal grpo --config examples/demo-vlm.toml $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)  # after a change to the settings
	$(BIN)/python -m docs.generate

# For the slow tests of GGUF exports. Each has its own folder, since each has its own libggml.
llama.cpp ollama: %: .tools/%/.ready

.tools/%/.ready:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/$*" \
	    --override-channels --channel conda-forge '$*=*=cpu*'
	touch $@

# uv downloads a Python if the machine has none that is new enough.
$(READY): pyproject.toml constraints.txt | $(UV)
	test -x $(BIN)/python || $(UV) venv --python '>=3.11,<3.14' .venv
	$(UV) pip install --quiet --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
