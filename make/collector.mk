COLLECTOR_BUILDER := go.opentelemetry.io/collector/cmd/builder@v0.165.0
# For Go's compiler. The programs are stripped, so it need not make what a debugger reads.
GO_COMPILE ?= -dwarf=false

.PHONY: collector stack

# Compared by content: a build takes minutes, and a fresh checkout makes every file look new.
collector:
	@test -x build/collector/otelcol-ml && cmp -s collector-config/builder.yaml build/collector/built.yaml || { \
		command -v go >/dev/null || { echo "Building the Collector needs Go 1.26 or later." >&2; exit 1; }; \
		mkdir -p build/collector && \
		go run $(COLLECTOR_BUILDER) --config collector-config/builder.yaml --gcflags "all=$(GO_COMPILE)" && \
		cp collector-config/builder.yaml build/collector/built.yaml; }

stack: collector .venv/dev
	PYTHONPATH=tests $(BIN)/python tools/stack.py
