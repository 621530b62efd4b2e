# Each target sets up what it needs in a virtual environment of its own checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# "gpu" installs paddlepaddle-gpu. A Paddle that is already in the environment is kept.
PADDLE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
CPP_FILES = $(shell find hosts infermeta kernels -name '*.h' -o -name '*.cc' -o -name '*.cu*')

# A checkout's build is only for the GPUs that are present. Newer ones than Hopper run sm_80's PTX.
GPUS := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| sed -nE 's/^8\..*/80-real/p; s/^9\..*/90a-real/p; s/^[1-9][0-9]\..*/80-virtual/p'))
export SEQFUSE_CUDA_ARCHITECTURES ?= $(GPUS)
export SEQFUSE_WITH_CUDA ?= $(if $(SEQFUSE_CUDA_ARCHITECTURES),,0)

.PHONY: demo test bench build docs lint format

demo: $(VENV)/.has-paddle build
	$(BIN)/python -m examples.demo

test: $(VENV)/.has-paddle $(VENV)/.has-torch $(VENV)/.has-examples $(VENV)/.has-test build
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

bench: $(VENV)/.has-torch $(VENV)/.has-bench build
	$(BIN)/python -m benchmark $(ARGS)

# Compiles what has changed, into the checkout. pip would hide the progress.
build: $(VENV)/.has-build
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python setup.py -q build_ext --inplace
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation -e .

docs: $(VENV)/.has-test build
	cp build/cmake-$$($(BIN)/python -c 'import sys; print(sys.implementation.cache_tag)')/codegen/docs/api.md docs/
	$(BIN)/python -m benchmark.report

lint: $(VENV)/.has-lint $(VENV)/.has-torch $(VENV)/.has-test build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	mkdir -p build/mypy && ln -sfn ../../python build/mypy/seqfuse
	MYPYPATH=build/mypy $(BIN)/mypy -p seqfuse -p codegen -p benchmark -p examples -m setup

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "tomli; python_version < '3.11'"

$(VENV)/.has-paddle: | $(BIN)/pip
	$(BIN)/pip list 2>/dev/null | grep -q '^paddlepaddle' || $(MAKE) $(VENV)/.has-$(PADDLE)
	$(BIN)/pip install -q setuptools
	touch $@

# Installs one extra of pyproject.toml, or with "build" the build's own requirements.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	@$(BIN)/python -c "import sys; toml = __import__('tomllib' if sys.version_info >= (3, 11) else 'tomli'); \
	p = toml.load(open('$<', 'rb')); extras = p['project']['optional-dependencies']; \
	print(*{**extras, 'build': p['build-system']['requires']}['$*'], sep='\n')" > $@.txt
	@echo "Installing the packages for '$*'"
	$(BIN)/pip install -q -r $@.txt
	mv $@.txt $@
