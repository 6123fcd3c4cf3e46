# Needs Python 3.11 or later, a C compiler and make. Everything is installed in .venv.
PYTHON ?= python3
EXTRAS ?= test
BIN := .venv/bin

KERNELS := $(shell find tracekit formats converters -name '*.pyx')
KERNEL_PARTS := $(shell find tracekit formats converters -name '*.px[di]')
KERNEL_HEADERS := $(shell find tracekit formats converters -name '*.px[di]')
comma := ,
INSTALLED := .venv/installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: demo install test exhaustive lint lowest bench fuzz docs pictures clean

demo: install
	$(BIN)/tracekit convert samples/ -o sample.pftrace
	$(BIN)/tracekit latency samples/
	@echo
	@echo "To see it, drop sample.pftrace on https://ui.perfetto.dev, or run:"
	@echo "    $(BIN)/tracekit open samples/"

install: $(INSTALLED)

$(INSTALLED): pyproject.toml tracekit/_building.py $(KERNELS) $(KERNEL_HEADERS) $(KERNEL_PARTS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tracekit needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(EXTRAS)]'
	$(BIN)/python -m compileall -q tracekit formats converters
	touch $@

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

exhaustive:
	$(MAKE) --no-print-directory test ARGS="-m ''"

lint:
	$(MAKE) --no-print-directory install EXTRAS=$(if $(findstring lint,$(EXTRAS)),$(EXTRAS),lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lowest: install
	.ci/lowest

bench: install
	$(BIN)/python -m tests.benchmarks.conversions $(ARGS)

fuzz: install
	$(BIN)/python -m tests.fuzz.sanitized $(ARGS)

docs: install
	$(BIN)/python -m tests.support.table_docs > docs/tables.md
	$(BIN)/python -m tests.support.diagnostic_docs > docs/diagnostics.md
	$(BIN)/python -m tests.support.cause_docs > docs/causes.md
	$(BIN)/python -m tests.support.manual

pictures: install
	$(BIN)/python -m tests.support.pictures

clean:
	rm -rf .venv build dist *.egg-info sample.pftrace
	rm -f $(KERNELS:.pyx=.*.so) tracekit/_kernel_support.*.so
