# The core tests again, at both ends of what pyproject.toml allows.
PYTHON_oldest := $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
PYTHON_newest := 3.15
# Ray has a wheel for neither.
CORE_EXTRAS := --extra aws --extra kubernetes --extra ui
CORE_TOOLS := absl-py attrs flask flask-cors grimp hydra-core hypothesis ipython ml-collections \
	'moto[s3]' pandas playwright pydantic pytest pytest-timeout tensorboard tensorboardX
UV := $(shell grep '^uv==' constraints.txt)

.PHONY: pythons test-oldest test-newest

pythons: build/python-oldest/ready build/python-newest/ready

test-oldest test-newest: test-%: build/python-%/ready
	build/python-$*/bin/python -m pytest -m "core and not soak"

build/python-oldest/ready build/python-newest/ready: build/python-%/ready: build/python-%/pins.txt
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode --constraint $< \
		--requirement pyproject.toml $(CORE_EXTRAS) --editable . $(CORE_TOOLS)
	touch $@

# The lowest version of each dependency that can be installed with the others. The test tools take
# no part in the choice, so they cannot lift a floor.
build/python-oldest/pins.txt: pyproject.toml make/pythons.mk | build/python-oldest/bin/uv
	rm -f $@
	$(@D)/bin/uv pip compile --quiet --python $(@D)/bin/python --resolution lowest-direct \
		--only-binary :all: $(CORE_EXTRAS) pyproject.toml --output-file $@

build/python-newest/pins.txt: constraints.txt pyproject.toml make/pythons.mk | build/python-newest/bin/uv
	cp $< $@

build/python-oldest/bin/uv build/python-newest/bin/uv: build/python-%/bin/uv:
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath build/python-$*) --override-channels \
			--channel conda-forge python=$(PYTHON_$*) pip; \
	else \
		python$(PYTHON_$*) -m venv build/python-$*; \
	fi
	$(@D)/python -m pip install --quiet $(UV)
