# Each target installs what it needs into a virtual environment of its own: .venv-GROUP, for a
# dependency group of pyproject.toml. `make help` lists the targets.

PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
RANKS ?= 2
PORT ?= 8000
SEEDS ?= 1000
TORCH ?= 2.14.1
DEVICE ?= cuda
ARGS ?=

# The tests start hundreds of processes, which would each compile nuvec again.
unexport PYTHONDONTWRITEBYTECODE

DEMO := $(VENV)-demo/bin/python
TEST := $(VENV)-test/bin/python
LINT := $(VENV)-lint/bin/python
SERVE := $(VENV)-serve/bin/python
PEERS := $(VENV)-peers/bin/python
TORCH_PATH := $(VENV)-torch-$(TORCH)
NEEDS_PEERS := frameworks mlx models launchers server serving plugin pytorch gpu

.PHONY: help demo test lint docs stubs serve bench chaos simulate fuzz sanitize clean
.PHONY: test-peers test-torch test-gpu test-large test-network test-rdma test-arm test-install

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1	/p' Makefile | expand -t 14

demo: $(VENV)-demo/ready ## multiply by a matrix sharded across 4 ranks, on each engine
	$(DEMO) scripts/demo.py

serve: $(VENV)-serve/ready ## serve a model across ranks (MODEL=, RANKS=, PORT=, ARGS=--help)
	$(SERVE) -m nuvec serve "$(MODEL)" -n $(RANKS) --port $(PORT) $(ARGS)

test: $(VENV)-test/ready ## the tests that need only Python and a C compiler
	$(TEST) -m pytest -q -n 3 $(ARGS)

lint: $(VENV)-lint/ready ## ruff, mypy, and the C with warnings as errors
	$(LINT) -m ruff check
	$(LINT) -m ruff format --check
	$(LINT) -m mypy
	PYTHON=$(LINT) scripts/check-c

docs: $(VENV)-docs/ready ## the manual and the API reference as a site, in build/site
	$(VENV)-docs/bin/python -m mkdocs build -f scripts/docs/mkdocs.yml

stubs: $(VENV)-test/ready ## write the types of the module-level calls from Group's methods
	$(TEST) -m scripts.write_stubs

bench: $(VENV)-peers/ready ## time nuvec beside MLX, gloo, MPICH and bare C (ARGS=--help)
	$(PEERS) -m scripts.bench $(ARGS)

chaos: $(VENV)-test/ready ## kill, stop and cut ranks at random (ARGS=--help)
	$(TEST) -m scripts.chaos $(ARGS)

simulate: $(VENV)-test/ready ## seeded programs: the protocol under faults (ARGS=--help), and both engines (SEEDS=)
	$(TEST) -m scripts.simulation $(ARGS)
	$(TEST) -m pytest -q -n 3 tests/differential --seeds=$(SEEDS)

fuzz: ## fuzz the C that reads from peers; needs clang
	scripts/fuzz $(ARGS)

sanitize: $(VENV)-test/ready ## the native tests under ASan, UBSan and TSan; Linux
	PYTHON=$(TEST) scripts/sanitize address,undefined
	PYTHON=$(TEST) scripts/sanitize thread

test-peers: $(VENV)-peers/ready $(VENV)-serve/ready ## with real MLX, PyTorch, launchers and models
	SERVER_PYTHON=$(abspath $(SERVE)) \
		$(PEERS) -m pytest -q $(addprefix tests/system/,$(NEEDS_PEERS)) scripts/examples $(ARGS)

test-torch: $(VENV)-peers/ready $(TORCH_PATH)/ready ## the backend on another version of PyTorch (TORCH=)
	PYTHONPATH=$(abspath $(TORCH_PATH)) $(PEERS) -c \
		'import torch; assert torch.__version__.startswith("$(TORCH)"), torch.__version__'
	PYTHONPATH=$(abspath $(TORCH_PATH)) $(PEERS) -m pytest -q tests/system/pytorch $(ARGS)

test-gpu: $(VENV)-peers/ready ## arrays on a real GPU, then their speed beside gloo (DEVICE=cuda, mps or cupy)
	$(PEERS) -m pytest -q tests/system/gpu --device $(DEVICE) $(ARGS)
	$(PEERS) -m scripts.bench.pytorch --device $(DEVICE:cupy=cuda)
	$(PEERS) -m scripts.bench.pytorch --device $(DEVICE:cupy=cuda) --shared-memory

test-large: $(VENV)-test/ready ## arrays over 2 GiB, and a million tags
	$(TEST) -m pytest -q tests/system/large $(ARGS)

test-network: $(VENV)-peers/ready ## cut and shaped links; needs root, iproute2 and nftables
	$(PEERS) -m pytest -q tests/system/network tests/system/bench $(ARGS)

test-rdma: $(VENV)-test/ready ## JACCL on Soft-RoCE in a QEMU guest; see scripts/test-rdma
	PYTHON=$(TEST) scripts/test-rdma -q $(ARGS)

test-arm: $(VENV)-peers/ready ## compile for Apple silicon, and run the Arm kernels; needs qemu-user
	PYTHON=$(PEERS) scripts/check-arm

test-install: $(VENV)-peers/ready ## install from a wheel, a git URL and with no compiler
	PYTHON=$(PEERS) scripts/check-install

clean: ## remove the virtual environments and what was built
	rm -rf $(VENV)-* build dist src/*.egg-info src/nuvec/*.so

# It goes in front of the peers' environment, which then need not be installed twice.
$(TORCH_PATH)/ready: | $(VENV)-peers/ready
	$(PEERS) -m pip install -q --no-compile --upgrade --target $(@D) torch==$(TORCH)
	@touch $@

# All environments share the C parts in src/nuvec. Old ones would hide a build that fails.
.PRECIOUS: $(VENV)-%/ready
$(VENV)-serve/ready $(VENV)-peers/ready: EXTRAS := [serve]
$(VENV)-%/ready: pyproject.toml setup.py $(wildcard src/native/*/* src/emulator/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "nuvec needs Python 3.11 or later. Name one, as in PYTHON=python3.12."; exit 1; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q 'pip>=25.1'
	rm -f src/nuvec/*.so
	$(@D)/bin/python -m pip install -q --group $* -e '.$(EXTRAS)' $(PIP_ARGS)
	@$(@D)/bin/python -c 'import nuvec._native' || \
		{ echo "The C extension was not built. Is a C compiler installed?"; exit 1; }
	@touch $@
