# Everything at once for 20 minutes, with ranks, helpers and servers killed at random.
# `make soak-together SOAK_MINUTES=3 SOAK_SEED=7` is shorter, and repeats an earlier order of kills.
.PHONY: soak-together

SOAK_NEEDS := .venv/dev build/frameworks/ready collector seaweedfs

soak-together: $(SOAK_NEEDS)
	$(BIN)/pytest tests/soak/test_together.py

soak: $(SOAK_NEEDS)
