PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
PYTEST_FLAGS ?= -q -n auto --maxprocesses 4 --dist loadgroup
COMMAND_TESTS := cli data estimators inference report study tasks training released/test_folders.py released/test_fits.py released/test_changed_defaults.py

# pip compiles nothing here, so Python must cache what it imports: many tests start a new process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-library test-oldest lint

demo: .venv/.runtime
	$(BIN)/torchdrop demo --fit --out runs/demo-fit

docs: .venv/.docs
	rm -rf build/pages
	mkdir -p build/pages/benchmarks/few_labels build/pages/benchmarks/in_use
	cp -R README.md CHANGELOG.md CITATION.cff CONTRIBUTING.md LICENSE docs examples build/pages
	cp benchmarks/few_labels/README.md build/pages/benchmarks/few_labels
	cp benchmarks/in_use/README.md build/pages/benchmarks/in_use
	$(BIN)/mkdocs build

test: .venv/.dev
	$(BIN)/pytest $(PYTEST_FLAGS)

test-library: .venv/.dev
	$(BIN)/pytest $(PYTEST_FLAGS) $(COMMAND_TESTS:%=--ignore=tests/%)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest $(PYTEST_FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e ".[dev]"
	touch $@ .venv/.runtime .venv/.docs

.venv/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e ".[docs]"
	touch $@ .venv/.runtime

$(OLDEST)/.created: .ci/oldest.yml
	@command -v micromamba >/dev/null || { \
		echo "make test-oldest needs micromamba, which is not on PATH. Install it, and try again." >&2; \
		exit 1; }
	rm -rf $(OLDEST)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(OLDEST)" --file $<
	touch $@

$(OLDEST)/.installed: pyproject.toml $(OLDEST)/.created
	$(OLDEST)/bin/python -m pip install --quiet --no-deps -e .
	touch $@
