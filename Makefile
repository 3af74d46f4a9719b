# Needs only Python 3.11+ and make. Everything is installed into .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
ASV := cd asv_benchmarks && $(BIN)/asv
BASE ?= HEAD~1
ONLY ?= .

.PHONY: test demo docs examples lint bench bench-compare peers clean

# A file's tests stay in one worker, which builds their fixtures once. Each worker imports
# everything, so more than four gain little. Cached bytecode spares the tests' many subprocesses.
test: .venv/test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile

demo: .venv/gym
	$(BIN)/python examples/demo.py

# Renders the manual in build/manual. Any warning is an error.
docs: .venv/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/manual

# Renews the output and the pictures that the manual's examples show.
examples: .venv/test
	$(BIN)/python docs/refresh.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Benchmarks the checkout and builds the site in asv_benchmarks/.asv/html.
bench: .venv/dev
	$(ASV) machine --yes
	$(ASV) run --python=same --set-commit-hash $$(git rev-parse HEAD) --bench '$(ONLY)' --show-stderr
	$(ASV) publish

# Fails if HEAD is 1.2 times worse than BASE in a time, a memory peak, an error or a loss.
bench-compare: .venv/dev
	$(ASV) machine --yes
	$(ASV) continuous --factor 1.2 --bench '^(?!.*\.track_(?!error|loss|regret)).*($(ONLY))' $$(git rev-parse $(BASE) HEAD)

# The other packages that the benchmarks compare with. Without them those rows are skipped.
peers: .venv/dev
	$(BIN)/pip install -r asv_benchmarks/peers.txt

clean:
	rm -rf .venv build dist *.egg-info asv_benchmarks/.asv docs/reference

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/gym .venv/docs .venv/test: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable '.[$(@F)]'
	touch $@

# This extra includes the others.
.venv/dev: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/gym .venv/docs .venv/test
