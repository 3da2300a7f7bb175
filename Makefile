PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# What an editable install compiles or copies.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt \
	$(shell find backend model_repository npu_runtime/platforms/cpu/csrc -type f -not -name '*.pyc')

# The emulated Ascend chips have their own environment, since torch-npu changes every `import torch`.
# It holds only what the `ascend` extra adds, and takes the rest, the kernels too, from the main one.
ASCEND_VENV ?= $(VENV)-ascend
ASCEND_INSTALLED := $(ASCEND_VENV)/.installed
ASCEND_PYTHON := . $(ASCEND_VENV)/placeholders.sh && $(ASCEND_VENV)/bin/python

# lm-evaluation-harness is heavy, so only `make test-full` installs it, in one more such environment.
LM_EVAL_VENV := $(VENV)-lm-eval
LM_EVAL_INSTALLED := $(LM_EVAL_VENV)/.installed

# So are the libraries of the 4-bit formats. Their packing code needs only a few of their dependencies.
PACKERS_VENV := $(VENV)-packers
PACKERS_INSTALLED := $(PACKERS_VENV)/.installed
PACKERS := autoawq compressed-tensors gptqmodel msmodelslim
PACKERS_DEPENDENCIES := accelerate defuser device-smi easydict einops logbar loguru pillow pygtrie pypcre \
	requests scipy threadpoolctl tokenicer torchao wcmatch

# And so is OpenAI's Triton, which can interpret the GPU's kernels on a CPU. A CUDA build of torch has its own.
CUDA_VENV := $(VENV)-cuda
CUDA_INSTALLED := $(CUDA_VENV)/.installed
CUDA_PYTEST = OMP_NUM_THREADS=1 $(CUDA_VENV)/bin/python -m pytest --numprocesses=$(WORKERS) tests/cuda

# How many processes run each suite.
WORKERS ?= 2
ASCEND_WORKERS ?= $(WORKERS)
# OpenMP threads that spin would starve the other workers. The emulator's tensors are too small for threads.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=$(WORKERS)
ASCEND_PYTEST := export OMP_NUM_THREADS=1 && $(ASCEND_PYTHON) -m pytest --numprocesses=$(ASCEND_WORKERS) tests/ascend

# The last wheel whose perf_analyzer runs with a glibc before 2.38.
PERF_ANALYZER := $(VENV)/sdk/bin/perf_analyzer

PIP_INSTALL := install --constraint constraints.txt
site_packages = $$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# Makes an environment that also sees the packages of the main one.
define extend_main_environment
$(BIN)/python -m venv --without-pip $(1)
echo "import site; site.addsitedir('$(call site_packages,$(VENV))')" \
	> "$(call site_packages,$(1))/main_environment.pth"
endef

.PHONY: install install-dependencies install-project install-all demo lint test test-ascend test-cuda test-full ascend-costs

install: $(INSTALLED)

install-all: install $(ASCEND_INSTALLED) $(PERF_ANALYZER)

# The pip that comes with Python may lack --only-deps.
$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(PIP_INSTALL) pip
	touch $@

# The kernels compile while pip, which uses one core, fetches the dependencies.
$(INSTALLED): $(BUILD_INPUTS) | $(VENV)/.pip
	$(MAKE) --jobs=2 --no-print-directory install-dependencies install-project
	touch $@

install-dependencies: | $(VENV)/.pip
	$(BIN)/pip $(PIP_INSTALL) --only-deps '.[server,bench,dev]'

install-project: | $(VENV)/.pip
	$(BIN)/pip $(PIP_INSTALL) --no-deps --editable .

$(ASCEND_INSTALLED): pyproject.toml constraints.txt tests/ascend/cann_placeholders.py | $(INSTALLED)
	$(call extend_main_environment,$(ASCEND_VENV))
	$(BIN)/pip --python $(ASCEND_VENV) $(PIP_INSTALL) --only-deps '.[ascend]'
	printf '#!/bin/sh\nexec "%s" "%s" "$$@"\n' "$(abspath $(ASCEND_VENV))/bin/python" \
		"$(abspath $(BIN))/triton-npu" > $(ASCEND_VENV)/bin/triton-npu
	chmod +x $(ASCEND_VENV)/bin/triton-npu
	$(ASCEND_VENV)/bin/python tests/ascend/cann_placeholders.py $(ASCEND_VENV)/placeholders \
		> $(ASCEND_VENV)/placeholders.sh
	touch $@

$(LM_EVAL_INSTALLED): constraints.txt | $(INSTALLED)
	$(call extend_main_environment,$(LM_EVAL_VENV))
	$(BIN)/pip --python $(LM_EVAL_VENV) $(PIP_INSTALL) 'lm_eval[api]' accelerate
	touch $@

$(PACKERS_INSTALLED): constraints.txt | $(INSTALLED)
	$(call extend_main_environment,$(PACKERS_VENV))
	$(BIN)/pip --python $(PACKERS_VENV) $(PIP_INSTALL) $(PACKERS_DEPENDENCIES)
	$(BIN)/pip --python $(PACKERS_VENV) $(PIP_INSTALL) --no-deps $(PACKERS)
	touch $@

$(CUDA_INSTALLED): | $(INSTALLED)
	$(call extend_main_environment,$(CUDA_VENV))
	$(BIN)/pip --python $(CUDA_VENV) $(PIP_INSTALL) 'triton>=3.6'
	touch $@

$(PERF_ANALYZER): | $(VENV)/.pip
	$(BIN)/pip install --no-deps --only-binary :all: --platform manylinux1_x86_64 --target $(VENV)/sdk \
		tritonclient==2.51.0

demo: install
	$(BIN)/python -m client_examples.demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: install $(PERF_ANALYZER)
	$(PYTEST)

test-ascend: $(ASCEND_INSTALLED)
	$(ASCEND_PYTEST)

test-cuda: $(CUDA_INSTALLED)
	$(CUDA_PYTEST)

# Also needs cmake, qemu-user and g++-aarch64-linux-gnu.
test-full: install-all $(LM_EVAL_INSTALLED) $(PACKERS_INSTALLED) $(CUDA_INSTALLED)
	$(PYTEST) -m 'full or not full'
	$(ASCEND_PYTEST) -m 'full or not full'
	$(CUDA_PYTEST)

# CONFIGS is a folder of released models' config.json files, each named OWNER--MODEL.json.
ascend-costs: $(ASCEND_INSTALLED)
	$(ASCEND_PYTHON) -m tests.ascend.costs.table $(CONFIGS)
