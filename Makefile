PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# The tests start the command hundreds of times, and each start would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint lock

demo: $(INSTALLED)
	$(BIN)/evalmill run data/demo/eval.yaml --out runs/demo --fresh
	$(BIN)/python data/demo/query.py runs/demo

test: lint
	$(BIN)/pytest -n auto

# Also the tests that install agent frameworks, drive Chromium and start a Ray cluster.
test-all: test
	$(BIN)/pytest -m heavy

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --group dev --universal --python-version 3.11 \
		--generate-hashes --no-header --no-annotate --quiet -o requirements.lock

# The lock is complete. Without --no-deps, an older pip looks past it for a package that is asked for with an extra.
$(INSTALLED): requirements.lock pyproject.toml
	@echo 'Installing evalmill and its test tools into .venv, which takes a minute or two.'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --require-hashes -r requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps -e .
	touch $@
