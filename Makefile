PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
BENCHMARKS := $(patsubst dev/bench/bench_%.py,bench-%,$(wildcard dev/bench/bench_*.py))

.PHONY: demo playground quick test e2e lint bench soak generate release tools clean
.NOTPARALLEL:

demo: tools
	@$(BIN)/python -m dev.demo

playground: tools
	@$(BIN)/python -m dev.playground

quick: lint
	$(BIN)/pytest tests/unit -n 2 --dist worksteal $(ARGS)

test: tools
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Changes the cluster in KUBECONFIG. docs/development.md lists the settings.
e2e: tools
	$(BIN)/pytest tests/e2e --timeout 1800 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCHMARKS)

bench-%: tools
	@$(BIN)/python -m dev.bench.bench_$* $(ARGS)

soak: tools
	@$(BIN)/python -m dev.soak $(ARGS)

generate: $(READY)
	$(BIN)/python -m dev.generate
	$(BIN)/python -m dev.dashboard
	$(BIN)/python -m dev.status_picture

# IMAGE=REPOSITORY is the packaged chart's default image. TAG=vVERSION fails unless that is the version.
release: tools
	@$(BIN)/python -m dev.release $(if $(IMAGE),--image '$(IMAGE)') $(if $(TAG),--tag '$(TAG)')

tools: $(READY)
	@$(BIN)/python -m dev.tools

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

clean:
	rm -rf .venv .tools build dist *.egg-info
