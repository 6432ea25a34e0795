PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Stubs refuse a runtime older than their generator, so it is pinned, in an environment of its own.
GENERATOR := .venv-stubs
FLOWER := .venv-flower
NVFLARE := .venv-nvflare
LIGHTLY := .venv-lightly
DATA ?= cifar10
PROTOC := $(GENERATOR)/bin/python -m grpc_tools.protoc -Ifssl_common/wire=proto/fssl/v1 fssl_common/wire/federation.proto

.PHONY: install demo test test-cluster benchmarks tables lint stubs check-stubs

install: $(VENV)/.installed

demo: install
	$(BIN)/fssl demo

test: install
	$(BIN)/pytest -q -n 3 --dist worksteal -m 'not cluster and not slow'

test-cluster: install $(FLOWER)/.installed $(NVFLARE)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'cluster or slow'

benchmarks: install $(FLOWER)/.installed $(NVFLARE)/.installed $(LIGHTLY)/.installed
	$(BIN)/python -m benchmarks --data '$(DATA)'

tables: install
	$(BIN)/python -m benchmarks.tables

lint: install check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m benchmarks.tables --check

stubs: $(GENERATOR)/.installed
	$(PROTOC) --python_out=common --pyi_out=common --grpc_python_out=common

check-stubs: $(GENERATOR)/.installed
	rm -rf build/stubs && mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	for stub in build/stubs/fssl_common/wire/*; do diff -u "common/$${stub#build/stubs/}" "$$stub" || exit 1; done

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e '.[dev]'
	touch $@

$(GENERATOR)/.installed:
	$(PYTHON) -m venv $(GENERATOR)
	$(GENERATOR)/bin/pip install -q grpcio-tools==1.66.2
	touch $@

$(FLOWER)/.installed:
	$(PYTHON) -m venv $(FLOWER)
	$(FLOWER)/bin/pip install -q flwr==1.42.0
	touch $@

$(NVFLARE)/.installed:
	$(PYTHON) -m venv $(NVFLARE)
	$(NVFLARE)/bin/pip install -q nvflare==2.9.0
	touch $@

$(LIGHTLY)/.installed:
	$(PYTHON) -m venv $(LIGHTLY)
	$(LIGHTLY)/bin/pip install -q lightly==1.6.0
	touch $@
