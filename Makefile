PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install -q
PEER_OPTIONS ?= --no-deps
PYTEST = $(BIN)/python -m pytest -n 2 --dist loadfile

CORE = $(wildcard jaxlm_data/core/*.[ch])
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv
BUILD_CORE = $(BIN)/python setup.py -q build_ext --build-temp build/objects --build-lib

.PHONY: demo test pytest test-lowest test-newest test-maxtext sanitize benchmark

demo: $(VENV)/examples-installed
	$(BIN)/python examples/train.py

test: $(VENV)/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CORE)
	CFLAGS='-Wall -Wextra -Werror' $(BUILD_CORE) build/strict
	$(BIN)/python -m compileall -q jaxlm_data # or each process of a test may compile it anew
	$(PYTEST)

pytest: $(VENV)/all-installed
	$(PYTEST)

# Runs the tests with each dependency at its lower bound. PYTHON should be the oldest supported.
# pip backtracks for ever on these pins, so uv installs them. transformers needs newer packages than
# those, so it gets copies of its own.
test-lowest:
	$(PYTHON) -m venv build/lowest
	build/lowest/bin/python -m pip install -q uv
	$(PYTHON) tools/lowest_versions.py > build/lowest.txt
	$(MAKE) pytest VENV=build/lowest CONSTRAINTS='-c build/lowest.txt' PEER_OPTIONS= \
	    INSTALL='build/lowest/bin/uv pip install -q --system-certs --python build/lowest/bin/python'

# Runs them with today's releases, in a fresh environment: make test-newest PYTHON=python3.14
test-newest:
	rm -rf build/newest
	$(MAKE) pytest VENV=build/newest

# Trains with the real MaxText and Tunix, in environments of their own. It is too slow for CI.
test-maxtext:
	tools/test_maxtext.sh

# Runs the C under AddressSanitizer and UndefinedBehaviorSanitizer. It needs GCC on Linux.
# tests/core feeds it bad input, tests/order checks its arithmetic, and tests/releases reads every
# kind of rows through it. Other tests would add many minutes, and hardly a line of C.
sanitize: $(VENV)/all-installed
	CFLAGS='$(SANITIZERS) -g' LDFLAGS='$(SANITIZERS)' $(BUILD_CORE) build/sanitized
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc JAXLM_DATA_FUZZ_ROUNDS=20000 \
	$(BIN)/python -m pytest -q --capture=sys -o pythonpath='build/sanitized .' \
	    tests/core tests/order tests/releases tests/test_cache_damage.py

# It has an environment of its own, since litdata needs torch. OPTIONS go to tools/benchmark.py.
benchmark:
	$(MAKE) build/benchmark/litdata-installed VENV=build/benchmark
	build/benchmark/bin/python tools/benchmark.py $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'

$(VENV)/examples-installed: pyproject.toml setup.py $(CORE) | $(BIN)/python
	$(INSTALL) -e '.[examples]'
	touch $@

# The tests also run transformers, with the older tokenizers that it needs, from a folder of its own.
$(VENV)/all-installed: pyproject.toml setup.py $(CORE) | $(BIN)/python
	$(INSTALL) -e '.[all]' --group dev $(CONSTRAINTS)
	$(INSTALL) --upgrade $(PEER_OPTIONS) --target $(VENV)/old-tokenizers \
	    'tokenizers<0.24' 'transformers>=5,<6'
	touch $@

# litdata also asks for torchvision and obstore, which it needs only for images and buckets.
$(VENV)/litdata-installed: $(VENV)/all-installed
	$(INSTALL) torch==2.13.0 lightning-utilities tifffile
	$(INSTALL) --no-deps litdata==0.2.78
	touch $@
