PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
QUESTION ?= What is the capital of France?
DIST := dist/$(notdir $(MODEL))
ARCH ?= sm_90
JOBS ?= 2
GPU_LIBRARIES := build/gpu-libraries
export QUESTION
# Packages are installed without bytecode. The tests start hundreds of processes, and each would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint soak fuzz test-real test-gpu gpu-libraries bench bench-gpu clean

run: $(DIST)/weights.safetensors $(DIST)/llmc-config.json
	$(BIN)/llmc compile $(DIST) -o $(DIST)/lib.so
	$(BIN)/llmc chat $(DIST) --model-lib $(DIST)/lib.so --set "temperature=0" --prompt "$$QUESTION"

# A file stays with one worker, so that its servers start once. With every core taken, BLAS threads would only spin.
test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/installed
	$(BIN)/python -m pytest -m soak -s

fuzz: $(VENV)/installed
	$(BIN)/python -m pytest -m soak -s tests/fuzz

test-real: $(VENV)/installed
	$(BIN)/python -m pytest -m real

# Takes its libraries from `make gpu-libraries` if that has run, on this host or another.
test-gpu: $(VENV)/installed
	$(BIN)/python -m pytest -m gpu $(if $(wildcard $(GPU_LIBRARIES)),--libraries=$(GPU_LIBRARIES))

gpu-libraries: $(VENV)/installed
	rm -rf $(GPU_LIBRARIES)
	$(BIN)/python -m pytest -q -m gpu --compile-for $(ARCH) --libraries=$(GPU_LIBRARIES)

bench: $(VENV)/installed
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks.cpu_race

bench-gpu: $(VENV)/installed
	$(BIN)/python -m benchmarks.gpu_race
	$(BIN)/python -m benchmarks.serving_race $(addprefix --peer ,$(PEERS))

clean:
	rm -rf build dist

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@

$(DIST)/weights.safetensors: | $(VENV)/installed
	$(BIN)/llmc convert_weight $(MODEL) --quantization q4f16_1 -o $(DIST)

$(DIST)/llmc-config.json: | $(VENV)/installed
	$(BIN)/llmc gen_config $(MODEL) --quantization q4f16_1 -o $(DIST)
