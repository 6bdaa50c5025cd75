# Each target sets up what it needs in .venv. Python 3.11 or later, make and cc must be there.
PYTHON ?= python3
VENV ?= .venv
pinned = $(shell $(PYTHON) -c "import tomllib; print(tomllib.loads(open('ascend_ref/versions.toml', encoding='utf-8-sig').read())['$(1)'])")
VLLM ?= $(call pinned,vllm_version)
OLDEST := $(call pinned,vllm_oldest)
WORKERS ?= 2
TESTS ?= tests/engine
NOTEBOOKS ?= notebooks

BIN := $(abspath $(VENV))/bin
RUNTIME := $(VENV)/.runtime-$(VLLM)
DEV := $(VENV)/.dev-$(VLLM)
# Without bytecode, importing vLLM takes three times as long.
BYTECODE ?= --compile-bytecode
INSTALL := "$(BIN)/uv" pip install --python "$(BIN)/python" $(BYTECODE) -e . vllm==$(VLLM)
RUN := PATH="$(BIN):$$PATH"
# Starting engines takes most of the tests' time and uses one core, so files run side by side.
PYTEST := $(RUN) OMP_NUM_THREADS=1 pytest --nbval -n $(WORKERS) --dist loadfile
EMULATED := ASCEND_REF_DEVICE=emulator $(PYTEST)

.PHONY: help demo install test thorough window end-to-end lint docs lab bench export absorb format record

help:
	@sed -n 's/^\([a-z]*\):.*## /make \1\t/p' Makefile | expand -t 15

demo: $(RUNTIME) ## chat with a small model
	$(RUN) python -m tools.demo

install: $(DEV) ## set up .venv with the development tools

test: lint docs ## everything that CI checks
	$(PYTEST) --durations 15 -m "not emulator_only and not thorough" $(ARGS)
	$(EMULATED) --durations 5 -m "(emulated or emulator_only) and not thorough" tests/engine

thorough: $(DEV) ## the tests that are too long for CI
	$(PYTEST) -m "thorough and not emulator_only" tests $(ARGS)
	$(EMULATED) -m "thorough and (emulated or emulator_only)" tests/engine $(ARGS)

# Compiling every installed file takes longer than a short run, so here imports write the bytecode.
window: ## the end-to-end tests on the oldest supported vLLM, in an environment of its own
	PYTHONDONTWRITEBYTECODE= $(MAKE) end-to-end VENV=_build/oldest VLLM=$(OLDEST) BYTECODE=

end-to-end: $(DEV)
	$(PYTEST) -m "not emulator_only and not thorough" $(TESTS) $(ARGS)

lint: $(DEV) ## the export check, ruff and mypy
	$(RUN) python -m tools.literate check
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

docs: $(DEV) ## build the book in _build/html
	$(RUN) sphinx-build -W --fresh-env --quiet -d _build/doctrees . _build/html

lab: $(DEV) ## open the chapters in JupyterLab
	mkdir -p "$(VENV)/share/jupyter/lab/settings"
	cp tools/lab.json "$(VENV)/share/jupyter/lab/settings/overrides.json"
	$(RUN) jupyter lab --ip 127.0.0.1 --LabApp.default_url=/lab/tree/notebooks $(ARGS)

bench: $(DEV) ## measure speed beside the peers, and redraw docs/performance.md
	$(RUN) python -m benchmarks $(ARGS)

export: $(DEV) ## write the package from the notebooks
	$(RUN) python -m tools.literate export

absorb: $(DEV) ## carry edits made in the package back to the notebooks
	$(RUN) python -m tools.literate absorb

format: $(DEV) ## format every cell and every Python file
	$(RUN) python -m tools.literate format
	$(RUN) ruff format

record: export ## run NOTEBOOKS and store their outputs and figures
	$(PYTEST) --record $(NOTEBOOKS)

$(VENV)/bin/uv:
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet uv

$(RUNTIME): pyproject.toml ascend_ref/versions.toml | $(VENV)/bin/uv
	rm -f "$(VENV)"/.runtime-* "$(VENV)"/.dev-*
	$(INSTALL)
	touch $@

$(DEV): $(RUNTIME) docs/requirements.txt
	$(INSTALL) --group dev -r docs/requirements.txt
	touch $@
