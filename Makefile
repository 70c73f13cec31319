# Each target sets up what it needs in a local virtual environment. ARGS goes to the program:
#   make test ARGS="-k lora"
PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers

EXTENSION := pymlxc/core/_mlxc.abi3.so
PACKAGING := pyproject.toml setup.py buildlib/target.py
NATIVE := build_ffi.py $(wildcard buildlib/*.py pymlxc/core/shim/* vendor/*/*.* vendor/*/*/*.*)

.PHONY: help demo test test-peers lint bench asan check-macos check-arm docs dist clean
.NOTPARALLEL:
.DELETE_ON_ERROR:

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1|/p' Makefile | awk -F'|' '{ printf "%-17s%s\n", $$1, $$2 }'

demo: $(VENV)/.llm $(EXTENSION) ## fine-tune a small chat model, and show it before and after
	$(VENV)/bin/python examples/demo.py --out out/demo $(ARGS)

test: $(VENV)/.dev $(EXTENSION) ## the tests, on tiny models
	$(VENV)/bin/python -m pytest -q $(ARGS)

test-peers: $(PEERS)/.peers $(EXTENSION) ## compare with PyTorch, mlx-lm and, if on PATH, llama.cpp
	$(PEERS)/bin/python -m pytest -q -rs tests/peers $(ARGS)

lint: $(VENV)/.dev ## ruff, mypy and the rules on imports
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

bench: $(PEERS)/.peers $(EXTENSION) ## speed and memory beside the peers
	$(PEERS)/bin/python -m pytest benchmarks $(ARGS)

# Works on a copy, to leave the usual build alone. libstdc++ is preloaded so that the sanitizer can
# intercept exceptions. Python keeps memory at exit, so leaks are left to the tests that count them.
# The check for use after return is off, since with GCC 13 the AVX-512 code faults on its stand-in stack.
asan: $(VENV)/.dev ## the binding's tests under AddressSanitizer (Linux, GCC)
	rm -rf build/asan/pymlxc build/asan/tests && mkdir -p build/asan
	cp -R pymlxc vendor buildlib tests build_ffi.py pyproject.toml build/asan
	CXXFLAGS="-g -fsanitize=address" LDFLAGS=-fsanitize=address \
		$(VENV)/bin/python build/asan/build_ffi.py
	cd build/asan && ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=0 \
		PYTHONMALLOC=malloc \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(VENV))/bin/python -m pytest -q --capture=sys tests/core tests/nn $(ARGS)

check-macos: $(VENV)/.cross ## build for a Mac from Linux, and check it against Apple's wheels
	$(VENV)/bin/python tests/cross/macos.py build/macos

check-arm: $(VENV)/.dev ## build for Linux on Arm, and test the kernels under qemu
	tests/cross/arm.sh $(abspath $(VENV))/bin/python build/arm $(or $(ARGS),tests/nn/test_kernels.py)

docs: $(VENV)/.dev $(EXTENSION) ## write the API reference and the tables of settings
	$(VENV)/bin/python docs/write_settings.py
	$(VENV)/bin/python docs/write_api.py

dist: $(VENV)/.dev ## the sdist, and a wheel built from it, in dist/
	$(VENV)/bin/python -m build $(ARGS)

clean: ## remove the environments and everything built
	rm -rf $(VENV) $(PEERS) build dist *.egg-info $(EXTENSION)
	rm -f pymlxc/core/libmlxc.* pymlxc/core/_build.json

OLDEST_MINOR := 10
$(PEERS)/.peers: OLDEST_MINOR := 11
new_enough = $(shell $1 -c 'import sys; sys.exit(sys.version_info < (3, $(OLDEST_MINOR)))' \
	2>/dev/null && echo yes)
too_old = $(error Python 3.$(OLDEST_MINOR) or later is needed, but $(PYTHON) is \
	$(or $(shell $(PYTHON) -c 'import platform; print(platform.python_version())' 2>/dev/null),missing). \
	Install one and name it, as in: make PYTHON=python3.13 $(MAKECMDGOALS))
# This replaces an environment that is half made, or whose Python is too old or gone.
new_environment = $(if $(call new_enough,$(PYTHON)),,$(too_old)) \
	$(PYTHON) -m venv $(if $(wildcard $(@D)/pyvenv.cfg),--clear) $(@D)

# A stamp is named after the extra that it stands for.
$(VENV)/.llm $(VENV)/.dev $(VENV)/.cross $(PEERS)/.peers: $(PACKAGING)
	$(if $(and $(wildcard $(@D)/bin/pip),$(call new_enough,$(@D)/bin/python)),,$(new_environment))
	$(@D)/bin/pip install --quiet --editable ".[$(@F:.%=%)]"
	@touch $@

# Both environments import this one build, and either can renew it. Installing makes it too, which
# make does not notice: hence the second look.
$(EXTENSION): $(NATIVE)
	@if [ ! -e $@ ] || [ -n "$$(find $(NATIVE) -newer $@)" ]; then \
		echo "Rebuilding the native code"; \
		$$(ls $(VENV)/bin/python $(PEERS)/bin/python 2>/dev/null | head -1) build_ffi.py; \
	fi
