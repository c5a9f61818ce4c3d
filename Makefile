PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# For `make images`. BUILDER may also be podman or buildah.
REGISTRY ?=
TAG ?= $(shell sed -n 's/^appVersion: //p' charts/breakeven/Chart.yaml)
BUILDER ?= docker
BUILD_FLAGS ?=
IMAGES := breakeven breakeven-engine

.PHONY: install run lint test test-cluster generate images

install: .venv/test-tools

run: .venv/product
	$(BIN)/breakeven demo -f manifests/examples/demo.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --ignore tests/e2e/cluster

# Builds the images, and runs tests/e2e/cluster on a node of its own. It needs root.
test-cluster: install
	$(BIN)/python -m tests.support.kubernetes.sandbox $(BIN)/pytest tests/e2e/cluster

# Rewrites the CRDs, manifests/install.yaml and the reference in docs/resources.md.
generate: install
	$(BIN)/python -m tests.support.generated_files

# Builds both images, and pushes them if REGISTRY is set.
images: $(IMAGES:%=image-%)

image-%:
	$(BUILDER) build $(BUILD_FLAGS) --target $* --tag $(REGISTRY:%=%/)$*:$(TAG) .
	$(if $(REGISTRY),$(BUILDER) push $(REGISTRY)/$*:$(TAG))

.venv/product: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Breakeven needs Python 3.11 or later: set PYTHON=/path/to/python")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[engine]'
	touch $@

.venv/test-tools: .venv/product
	$(PIP) --editable '.[engine,test]'
	touch $@
