# Every target installs what it needs into .venv, from python3 alone.
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# An environment that is kept gets its bytecode when it is installed. One that is used once gets
# only that of the modules which are imported, so Python must be free to write it.
export UV_COMPILE_BYTECODE ?= 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-all demo test test-lowest test-all test-servers lint wheel-check docs \
	figures bench bench-r constraints

install: $(VENV)/.with-dev

install-all: install $(VENV)/.with-servers $(VENV)/.with-docs

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.with-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -c constraints.txt -e ".[$*]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest -q -n 2

test-all: test test-servers

test-servers: install $(VENV)/.with-servers
	$(BIN)/pytest -q -n 2 --dist loadgroup -m servers -rs \
		$$(grep -rl --include='test_*.py' 'mark\.servers' tests)

# A quick set of tests, on the oldest release of each dependency that pyproject.toml allows.
# That xarray writes a tree to netCDF only through netCDF4, unless an engine is named.
LOWEST := $(VENV)/lowest
# Two releases of numba would overwrite each other's compiled loops in the package's folders.
test-lowest: export NUMBA_CACHE_DIR := $(abspath $(LOWEST))/numba
# They run only briefly, so they are optimised less and compile sooner.
test-lowest: export NUMBA_OPT := 1
test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	UV_COMPILE_BYTECODE=0 $(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python \
		--resolution lowest-direct -e ".[sklearn]" "pytest>=8" "pytest-xdist>=3.6" "hypothesis>=6.120" \
		"netCDF4>=1.7.2"
	$(LOWEST)/bin/pytest -q mmd_scale tests/cli tests/store tests/files/test_files.py
	$(LOWEST)/bin/pytest -q -m servers tests/flows/test_flows.py::test_a_sweep_is_a_flow_with_an_artifact

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: install
	bash .ci/check-wheel $(abspath $(BIN))

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict
	@echo "Open site/index.html. Its search needs a server: $(BIN)/mkdocs serve"

figures: install $(VENV)/.with-servers
	$(BIN)/python tests/manual.py --refresh
	$(BIN)/python examples/digits.py docs/figures/digits.png
	$(BIN)/python examples/normal_scores.py docs/figures/normal_scores.png
	$(BIN)/mmd-scale sweep flows/error_against_epsilon.toml --out out/epsilon.zarr --overwrite
	$(BIN)/python -c "import mmd_scale as ms; ms.Report('out/epsilon.zarr').plot_error()\
	.savefig('docs/figures/error_against_epsilon.png')"
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute --inplace notebooks/*.ipynb

# Each writes its tables into the manual. One of them: make bench ONLY=pairs
# The timed ones need the machine to themselves.
STATISTICAL := real_data small_samples wrong_covariates tails trust posteriors reports multilevel \
	rejections simulators curves g_and_k regression
TIMED := machine peers scale other_peers groups pairs
ONLY ?= $(TIMED) $(STATISTICAL)
bench: $(VENV)/.with-bench
	mkdir -p out
	status=0; for name in $(ONLY); do \
		$(BIN)/python benchmarks/$$name.py | tee out/$$name.md; \
		$(BIN)/python benchmarks/publish.py out/$$name.md || status=1; \
	done; exit $$status

# The benchmarks real_data, reports and peers compare with R. This installs it on Debian, as root.
bench-r:
	apt-get install -y r-cran-lme4 r-cran-glmmtmb r-cran-jsonlite r-cran-emmeans r-cran-metafor

constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header \
		--no-annotate pyproject.toml -o constraints.txt
