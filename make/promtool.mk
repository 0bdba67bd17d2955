# Prometheus 3 reads the quoted names that CloudWatch uses. Debian and conda-forge have only 2.
# This is 3.15.1, which the Collector is built from too, so that Go's cache serves both.
PROMETHEUS_VERSION := v0.315.1
PROMETHEUS_MODULE := github.com/prometheus/prometheus@$(PROMETHEUS_VERSION)

.PHONY: promtool

promtool: build/promtool/$(PROMETHEUS_VERSION)

# Built inside the module, because `go install` refuses its replace directive.
build/promtool/$(PROMETHEUS_VERSION):
	@command -v go >/dev/null || { echo "Building promtool needs Go 1.26 or later." >&2; exit 1; }
	go mod download $(PROMETHEUS_MODULE)
	GOWORK=off go build -C "$$(go env GOMODCACHE)/$(PROMETHEUS_MODULE)" -trimpath -ldflags "-s -w" \
		-gcflags "all=$(GO_COMPILE)" -tags remove_all_sd -o $(abspath build/promtool/promtool) ./cmd/promtool
	touch $@
