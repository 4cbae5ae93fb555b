PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
RUN := PATH="$(BIN):$$PATH" scripts/isolated
# Every rank of every job would otherwise compile paradev anew.
unexport PYTHONDONTWRITEBYTECODE
NATIVE := $(wildcard paradev/transport/native/*)

.PHONY: venv demo test test-mpich lint protos bench soak clean

venv: $(VENV)/installed

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev,openmpi]"
	touch $@

demo: venv
	$(RUN) paradev run -n 2 mpirun_examples/train_digits.py

test: venv
	$(RUN) pytest

# Needs Debian's mpich package.
test-mpich: venv
	PARADEV_TEST_MPI=mpich $(RUN) pytest tests/test_ranks.py -k "two_ranks or manual"

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict paradev
	$(BIN)/lint-imports

# Needs protoc. Code from an old one, such as Debian 12's, loads in every later protobuf.
protos:
	protoc --python_out=. --pyi_out=. $$(find paradev -name '*.proto')

# ONLY="moves ops" picks tables.
bench: venv
	$(RUN) python benchmarks/run.py $(ONLY)

KILLS ?= 500
soak: venv
	$(RUN) python tests/soak/soak.py --kills $(KILLS)

clean:
	rm -rf $(VENV) build *.egg-info paradev/transport/*.so
