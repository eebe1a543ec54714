PYTHON ?= python3
BIN := .venv/bin

.PHONY: build
build:
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --no-deps \
	  --config-settings=build-dir=build/extension --editable .
