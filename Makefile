PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all lint bench benchmarks

TAXI := --env Taxi-v4 --observe examples/taxi.py:observe

# Human logs on which no gain can be shown, and then a gain that the real game confirms.
demo: out/overcooked.csv out/taxi.csv .venv/installed-demo
	$(BIN)/playalike improve out/overcooked.csv --style examples/overcooked.toml \
		--player "cook 2A" --out out/cook
	$(BIN)/playalike improve out/taxi.csv --style examples/taxi.toml --out out/taxi
	$(BIN)/playalike audit out/taxi $(TAXI)

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Speed: every interface, and then each job that has a peer, beside it.
bench: .venv/installed-benchmarks
	$(BIN)/python benchmarks/everything.py
	$(BIN)/python benchmarks/fibers.py
	$(BIN)/python benchmarks/evidence.py
	$(BIN)/python benchmarks/refinement.py
	$(BIN)/python benchmarks/planner_speed.py
	$(BIN)/python benchmarks/scale.py

# Those, and then gain and error rates.
benchmarks: bench out/overcooked.csv
	$(BIN)/python benchmarks/known_worlds.py
	$(BIN)/python benchmarks/u_wall.py
	$(BIN)/python benchmarks/td_pendulum.py
	$(BIN)/python benchmarks/promotions.py
	$(BIN)/python benchmarks/truth.py
	$(BIN)/python benchmarks/diagnosis.py
	$(INSTALL) --no-deps overcooked-ai==1.1.0
	$(BIN)/python benchmarks/overcooked_audit.py out/overcooked.csv examples/overcooked.toml

out/overcooked.csv: examples/overcooked_logs.py | .venv/installed-demo
	$(BIN)/python examples/overcooked_logs.py $@

out/taxi.csv: | .venv/installed-demo
	$(BIN)/playalike record $(TAXI) --policy examples/taxi.py:flawed --episodes 2000 --out $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[demo]"
	touch $@

# Only the tables of icu-sepsis are read, so it goes without its dependencies.
.venv/installed-dev .venv/installed-benchmarks: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$(@:.venv/installed-%=%)]"
	$(INSTALL) --no-deps icu-sepsis
	touch $@
