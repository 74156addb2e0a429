BIN := .venv/bin
UV := $(BIN)/uv
PYTEST_WORKERS ?= 3
SEED ?= 0
# A directory of talks in the IWSLT long-form layout. See docs/performance.md.
BENCH_DATA ?= $(error set BENCH_DATA to a directory of talks)

# There are three environments, because vLLM pins an older torch and qwen-asr an older transformers.
MAIN_ENV := .venv/.ready
VLLM_ENV := .venv-vllm/.ready
QWEN_ENV := .venv-qwen-asr/.ready
MAIN_PACKAGES := --extra eval --group dev
VLLM_PACKAGES := --extra gpu --group test --excludes requirements/excludes.txt
QWEN_PACKAGES := --group qwen-asr --excludes requirements/excludes.txt --overrides requirements/qwen-asr-overrides.txt
NATS := $(BIN)/nats-server

export PATH := $(CURDIR)/$(BIN):$(PATH)
# Trust the system's certificate authorities, as pip does.
export UV_SYSTEM_CERTS ?= 1
# Without bytecode, every process that imports torch and transformers spends over 10 s compiling them.
export UV_COMPILE_BYTECODE ?= 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install help demo test test-quick test-vllm test-qwen-asr test-install lint fuzz chaos bench bench-gpu \
	tools protos constraints

install: $(MAIN_ENV) ## Create .venv with livesub and the development packages (the default)

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: $(MAIN_ENV) $(NATS) ## Translate a short clip over a real nats-server
	$(BIN)/python demo/run.py

test: $(MAIN_ENV) $(NATS) tools ## Run the tests, with small real models
	$(BIN)/pytest --numprocesses $(PYTEST_WORKERS) --dist loadfile

test-quick: $(MAIN_ENV) $(NATS) ## Run the tests that are not marked slow: no model, no browser
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-vllm: $(VLLM_ENV) ## Test the vLLM engine on a CPU, in .venv-vllm
	CUDA_VISIBLE_DEVICES= .venv-vllm/bin/pytest tests/vllm

test-qwen-asr: $(QWEN_ENV) $(NATS) ## Test the qwen-asr back end on a CPU, in .venv-qwen-asr
	.venv-qwen-asr/bin/pytest tests/qwen_asr

test-install: $(UV) ## Install a wheel and a git URL outside the checkout, and translate a file with each
	scripts/check_install.sh

lint: $(MAIN_ENV) ## Run ruff, mypy and the import-linter contract
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

fuzz: $(MAIN_ENV) ## Fuzz the parsers at length, and check that their time is linear in the input
	FUZZ_LONG=1 $(BIN)/pytest tests/unit/test_fuzz.py

chaos: fuzz $(NATS) ## Fuzz, then inject faults into separate processes (SEED=0)
	OMP_NUM_THREADS=1 $(BIN)/python -u -m tests.chaos --seed $(SEED)

# The WhisperLiveKit baseline needs librosa's older numpy, so it shares the environment of qwen-asr.
bench: $(MAIN_ENV) $(QWEN_ENV) $(NATS) ## Run the CPU benchmarks (BENCH_DATA=DIRECTORY)
	$(call install_packages,.venv-qwen-asr,requirements/qwen-asr.txt,$(QWEN_PACKAGES) --group baseline)
	$(BIN)/python -m benchmarks.service_overhead
	$(BIN)/python -m benchmarks.large_state
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.speech --data $(BENCH_DATA)
	$(BIN)/python -m benchmarks.whisperlivekit_baseline --data $(BENCH_DATA)
	$(BIN)/python -m benchmarks.translator --data $(BENCH_DATA)

bench-gpu: $(MAIN_ENV) build/trace.json ## Run the GPU benchmark (BENCH_DATA=DIRECTORY)
	$(BIN)/python -m benchmarks.gpu_streams build/trace.json

build/trace.json: | $(MAIN_ENV)
	mkdir -p build
	$(BIN)/python -m benchmarks.record_trace --data $(BENCH_DATA) $@

tools: $(MAIN_ENV) ## Get the programs that the tests drive: ffmpeg, Chromium, Node.js and others
	scripts/get_test_tools.sh

protos: $(MAIN_ENV) ## Regenerate services/livesub/v1 from protos/
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=services --pyi_out=services protos/livesub/v1/*.proto
	$(BIN)/python -m grpc_tools.protoc -Iprotos --grpc_python_out=services protos/livesub/v1/api.proto

COMPILE := $(UV) pip compile pyproject.toml --quiet --no-annotate --custom-compile-command 'make constraints' \
	$(if $(UPGRADE),--upgrade)

constraints: $(UV) ## Update the pinned versions after a change in pyproject.toml (UPGRADE=1 for the latest releases)
	$(COMPILE) $(MAIN_PACKAGES) --output-file constraints.txt
	$(COMPILE) $(VLLM_PACKAGES) --output-file requirements/vllm.txt
	$(COMPILE) $(QWEN_PACKAGES) --group baseline --output-file requirements/qwen-asr.txt

# Arguments: the environment's directory, its constraints file, its package options.
install_packages = $(UV) pip install --python $1 --constraints $2 --editable . --requirements pyproject.toml $3

$(UV): .python-version
	@scripts/create_venv.sh

$(MAIN_ENV): pyproject.toml constraints.txt .python-version | $(UV)
	$(call install_packages,.venv,constraints.txt,$(MAIN_PACKAGES))
	$(UV) pip install --python .venv --no-deps --group clients
	touch $@

$(VLLM_ENV): PACKAGES := $(VLLM_PACKAGES)
$(QWEN_ENV): PACKAGES := $(QWEN_PACKAGES)
$(VLLM_ENV) $(QWEN_ENV): .venv-%/.ready: requirements/%.txt pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(call install_packages,$(@D),$<,$(PACKAGES))
	touch $@

$(NATS): | $(UV)
	scripts/get_nats_server.sh $(BIN)
