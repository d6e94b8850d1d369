PYTHON ?= python3
BIN := .venv/bin
TYPES := $(shell find src -name '*.pxd')
COMPILED := $(TYPES) $(TYPES:.pxd=.py)
AMD_SMI := 5.7.0 6.0.2 6.1.1 6.2.4 7.0.2
LANES := -n 3 --dist loadgroup

.PHONY: setup slurm makers demo test test-full lint bench gpu-check lock clean

setup: .venv/built .venv/installed

# Only what builds Fallow. The next rule adds what runs it, and the one after that the tools for development.
.venv/buildable: requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock setuptools Cython
	touch $@

.venv/built: .venv/buildable pyproject.toml setup.py $(COMPILED)
	$(BIN)/pip install --quiet --constraint requirements.lock --no-build-isolation -e .
	touch $@

.venv/installed: requirements.lock | .venv/built
	$(BIN)/pip install --quiet --no-deps -r requirements.lock
	touch $@

demo: .venv/built
	$(BIN)/fallow demo --out fallow-demo.html

test: setup
	$(BIN)/pytest $(LANES)

# The releases of Slurm that tests run on beside the installed one. It needs root, and `apt-get update` first.
slurm: build/slurm-24.11/unpacked build/slurm-26.05/unpacked

build/slurm-24.11/unpacked: SUITE = trixie
build/slurm-26.05/unpacked: SUITE = forky
build/slurm-%/unpacked:
	tests/tools/unpack-slurm $(@D) $(SUITE)
	touch $@

# The GPU makers' own programs that tests drive: the MPS control program, and old and new Python packages.
makers: build/mps/unpacked build/nvidia-ml-py-12.535.77/unpacked $(AMD_SMI:%=build/amdsmi-%/unpacked)

build/mps/unpacked:
	tests/tools/unpack-mps $(@D)
	touch $@

build/nvidia-ml-py-%/unpacked: | .venv/buildable
	$(BIN)/pip install --quiet --no-deps --target $(@D) nvidia-ml-py==$*
	touch $@

build/amdsmi-%/unpacked: | .venv/buildable
	$(BIN)/pip install --quiet --no-deps --target $(@D) amdsmi==$*
	touch $@

# Full counts, then the engine's tests again on a build that checks every index.
test-full: setup slurm makers
	FALLOW_TEST_FULL=1 $(BIN)/pytest $(LANES)
	FALLOW_CHECK_BOUNDS=1 $(BIN)/python setup.py --quiet build --build-base build/checked --build-lib build/checked/lib
	FALLOW_TEST_FULL=1 PYTHONPATH=build/checked/lib $(BIN)/pytest tests/replay --ignore-glob "*/test_live_*" \
		tests/probes

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each part runs even if another misses its target. The last three need root and Slurm. MINIFE=PATH adds miniFE.
bench: setup
	missed=0; for part in run monitor periods summaries advice sharing price capacity mpi_launches mpi_waits stalls scale portal one_job what_if real_slurm busy_site before_after; do $(BIN)/python bench/$$part.py || missed=1; done; exit $$missed

gpu-check: setup
	$(BIN)/python bench/gpu_check.py

# Pins the newest versions that pyproject.toml allows. Run it with the oldest supported Python.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet '.[dev]'
	build/lock/bin/pip freeze --all --exclude fallow --exclude pip > requirements.lock

clean:
	rm -rf .venv build src/*.egg-info fallow-demo.html
	find src -name '*.so' -delete
