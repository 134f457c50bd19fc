# The Python distribution. The Makefile includes this.

.PHONY: wheel check-install

# Writes an sdist and a wheel into dist/.
wheel: build/packager/bin/pyproject-build deps
	rm -rf dist
	DEPS=$(DEPS) $< --sdist --wheel

# An environment of its own, since making a wheel needs no torch.
build/packager/bin/pyproject-build:
	python3 -m venv build/packager
	build/packager/bin/python -m pip install --quiet build

# Installs in each way that the README offers, into new environments, and trains in each.
check-install: wheel
	python3 tools/check_install.py dist $(ARGS)

# torch.compile finds the backend in a distribution's metadata, so the checkout needs some too.
build: $(VENV)/.ortt-registered
$(VENV)/.ortt-registered: pyproject.toml $(VENV)/.ortt-ready
	$(PYTHON) tools/register_checkout.py
	@touch $@
