PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
RUN := PATH="$(BIN):$$PATH" scripts/isolated
# Every rank of every job would otherwise compile paradev anew.
unexport PYTHONDONTWRITEBYTECODE
# Each rank of a marked test would load these plugins too.
PYTEST := pytest -p no:anyio -p no:hypothesispytest
NATIVE := $(wildcard paradev/native/*.[ch] paradev/native/*/*.c)

.PHONY: venv demo test test-slow test-gpu test-mpich sites test-sites coverage lint docs protos bench soak clean

venv: $(VENV)/installed

# ALSO names further requirements. Most modules are never imported, so none is compiled ahead.
$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(ALSO) --editable ".[dev,openmpi]"
	touch $@

demo: venv
	$(RUN) paradev run -n 2 mpirun_examples/train_digits.py

# Jobs spend part of their time waiting, so it takes three workers to fill two cores.
WORKERS ?= 3
PARALLEL := -n $(WORKERS) --dist loadfile --no-loadscope-reorder --durations 10
test: venv
	$(RUN) $(PYTEST) $(PARALLEL) -m "not slow"

include tests/guard/judges/judges.mk

test-slow: venv judges
	$(RUN) $(PYTEST) $(PARALLEL) -m slow

# Its tests are skipped unless torch finds a GPU.
test-gpu: venv
	$(RUN) $(PYTEST) tests/pytorch/test_cuda.py -m gpu -rs

# Every Python process of every job is measured. One that is killed leaves no data.
coverage: venv judges
	rm -rf build/coverage && mkdir -p build/coverage
	COVERAGE_FILE=$(abspath build/coverage/data) $(RUN) coverage run -m $(PYTEST) $(PARALLEL)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# Needs Debian's mpich package.
test-mpich: venv
	PARADEV_TEST_MPI=mpich $(RUN) $(PYTEST) tests/*/test_ranks.py \
		-k "(collectives or recovery) and (2-mpi or 2-auto or manual)"

# `make sites` installs what the sites need into SITES, which every user must be able to read.
SITES ?= /var/tmp/paradev-sites-$(shell id -u)
include $(wildcard tests/sites/*.mk)

# ONLY="intel or mpich" picks sites or checks.
test-sites: venv sites
	PARADEV_TEST_SITES=$(abspath $(SITES)) $(RUN) $(PYTEST) tests/sites -v -k "$(ONLY)" \
		-n $(WORKERS) --dist loadgroup --durations 10

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict paradev paradev_autoload
	$(BIN)/lint-imports

# The site lands in build/site.
docs: venv
	PATH="$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

# Needs protoc. Code from an old one, such as Debian 12's, loads in every later protobuf.
protos:
	protoc --python_out=. --pyi_out=. $$(find paradev -name '*.proto')

# ONLY="matrix ops" picks tables. MPICH and Intel MPI are those of `make sites`.
bench: venv
	SITES=$(abspath $(SITES)) $(RUN) python benchmarks/run.py $(ONLY)

KILLS ?= 500
FAULTS ?= 300
HOST_CHANGES ?= 50
soak: venv
	$(RUN) python tests/soak/soak.py --kills $(KILLS)
	$(RUN) python tests/soak/soak.py --faults $(FAULTS) --jobs 2
	$(RUN) python tests/soak/soak.py --block-kills $(KILLS) --jobs 2
	$(RUN) python tests/soak/soak.py --host-changes $(HOST_CHANGES) --jobs 3

clean:
	rm -rf $(VENV) build *.egg-info paradev/*/*.so
