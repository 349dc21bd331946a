BIN := .venv/bin

.PHONY: demo test check docs

demo: .venv/installed
	$(BIN)/xrayfuse demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

check: .venv/installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python scripts/stage_manual.py
	$(BIN)/zensical build --strict

$(BIN)/pip:
	python3 -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	touch $@ .venv/installed
