PREFIX ?= $(if $(filter 0,$(shell id -u)),/usr/local,$(HOME)/.local)
# The supervisor runs only on Linux.
PROGRAMS := vivarium vivarium-fleet $(if $(filter linux,$(shell go env GOOS)),vivarium-guest)
export PATH := $(PATH):$(CURDIR)/.cache/tools/bin
# Its results hold paths, so checkouts cannot share them.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.cache/lint

.PHONY: build run install test test-quick test-long cover released test-upgrade bench-release test-kvm test-hosts golden record-nixos lint bench bench-kvm soak fuzz vendor-hash clean

build: ## Build the programs into bin/
	CGO_ENABLED=0 go build -trimpath -ldflags '-s -w' -o bin/ $(PROGRAMS:%=./cmd/%)

run: ## Install what is missing, boot the example, and run a command in it
	scripts/setup run
	$(MAKE) --no-print-directory build
	bin/vivarium run -f vivarium.hcl.example -- sh -c 'echo "Hello from $$(id -un) on Linux $$(uname -r), in $$PWD:" && ls'

install: build ## Install into PREFIX/bin
	mkdir -p "$(DESTDIR)$(PREFIX)/bin"
	install $(PROGRAMS:%=bin/%) "$(DESTDIR)$(PREFIX)/bin"

# These packages have tests with fake guests or much concurrency, which run under the race detector.
RACY := ./runner ./internal/guest/client ./internal/agent/ask ./internal/agent/task ./internal/agent/term \
	./internal/control/keeper ./internal/control/pool ./internal/control/project ./internal/control/tasks ./internal/ui/cli
NOT_RACY = $(filter-out $(shell go list $(RACY) ./e2e),$(shell go list ./...))
# A guest uses about one core, and some tests mostly wait.
JOBS ?= $(shell cores=$$(nproc); echo $$((cores < 4 ? cores + 1 : 4)))
E2E = go test -tags vm -count 1 -timeout 60m $(TESTFLAGS) ./e2e -jobs $(JOBS)

test: ## Install what is missing, run the quick tests, and test each promise on real guests
	scripts/setup test
	go test -race -count 1 $(TESTFLAGS) $(RACY)
	@go test -tags vm -count 1 $(TESTFLAGS) $(NOT_RACY)
	$(E2E) -skip '^TestLong'

# Go reruns only the packages that a change affects. It cannot see that e2e builds the programs, so e2e always runs.
# With -short, the property tests try fewer cases. With -o, Go keeps the test binaries, and does not link them again.
test-quick: ## Run the tests that boot no VM
	@go test -short -vet off -p $(JOBS) -o .cache/tests/ $(filter-out %/e2e,$(shell go list ./...))
	go test -vet off -count 1 ./e2e

test-long: ## Repeat the tests of real guests with the remaining backends and agents, and run the slowest tests
	scripts/setup test
	$(E2E) -run '^TestLong'

cover: ## Print the statement coverage of the quick tests
	mkdir -p .cache
	go test -count 1 -coverpkg ./... -coverprofile .cache/cover.out ./... >/dev/null
	go tool cover -func .cache/cover.out | tail -1

# RELEASE is the commit of the last release.
RELEASE := e2412b1

released:
	scripts/setup test
	rm -rf .cache/released .cache/released-source
	mkdir -p .cache/released-source
	git archive $(RELEASE) | tar -x -C .cache/released-source
	go -C .cache/released-source build -buildvcs=false -o ../released/ $(PROGRAMS:%=./cmd/%)

test-upgrade: released ## Start a sandbox and a worker with the last release, and use them with today's code
	go test -tags vm,upgrade -count 1 -v -run '^TestUpgrade' ./e2e

bench-release: released ## Compare the speed of today's code with the last release
	go test -tags vm,upgrade -run '^$$' -bench '^BenchmarkRelease$$' -benchtime 1x -timeout 30m ./e2e

# The tests of these two targets have the tag "hosts".
KVM_TESTS := -test.v -test.timeout 4h -test.run '^TestKVM|^TestReadme'
HOST_TESTS := -test.v -test.timeout 1h -test.run '^TestReadme|^Test(Long)?Conformance'

test-kvm: ## Run the main job on KVM: on this machine's if it works, and else inside an emulated host
	scripts/setup hosts
	if go test -tags vm,hosts -count 1 -run '^TestKVMWorks$$' ./e2e >/dev/null; then \
		go test -tags vm,hosts -count 1 ./e2e $(KVM_TESTS); \
	else \
		echo "Guests do not boot on this machine's KVM, so the tests run in an emulated host."; \
		scripts/on-debian emulated amd64 "cd e2e; ./e2e.test -prebuilt $(KVM_TESTS)"; \
	fi

test-hosts: ## Run the README's commands and the conformance suite on Debian 13, and the command on arm64
	scripts/setup hosts
	scripts/on-debian namespaces amd64 "make run install; cd e2e; ./e2e.test -prebuilt $(HOST_TESTS)"
	scripts/on-debian emulated arm64 "HOME=/tmp VIVARIUM_ACCEL=kvm setpriv --reuid=1234 --regid=1234 --clear-groups .cache/bin/vivarium doctor --boot"

record-nixos: ## Evaluate nixlib with the real nixpkgs, for the tests' stand-in guest
	go test ./nixlib -count 1 -timeout 1h -update -nix-flags '$(NIXFLAGS)'

golden: ## Rewrite the expected output in testdata/scripts, and the docs' table of held files
	go test ./internal/policy/pathrule -run TestTheDocsListTheHeldFiles -update
	go test ./e2e -run TestScripts -update

JS_TOOLS := .cache/tools/lint/node_modules/.bin
PYTHON_TOOLS := .cache/tools/python-lint

lint: ## Run the linters, on tests too, and check the types of the scripts in JavaScript and Python
	scripts/setup lint
	go vet -tags vm,hosts,upgrade ./...
	GOARCH=arm64 go vet ./...
	GOOS=darwin GOARCH=arm64 go vet ./cmd/vivarium ./cmd/vivarium-fleet
	golangci-lint run
	scripts/check-api
	$(JS_TOOLS)/tsc --noEmit --allowJs --checkJs --strict --target es2024 --types '' internal/ui/web/assets/*.js
	$(JS_TOOLS)/oxlint --deny-warnings e2e/testdata
	$(JS_TOOLS)/oxlint --deny-warnings --allow no-unused-vars internal/ui/web/assets # the files share one scope
	$(PYTHON_TOOLS)/bin/ruff check --no-cache internal e2e
	PYTHONPATH=$(PYTHON_TOOLS) /usr/bin/python3 -m mypy --strict --cache-dir .cache/mypy internal/control/ondemand/*.py
	shellcheck .ci/run scripts/* internal/*/*/*.sh testdata/standin/*/*.sh

bench: ## Measure what docs/performance.md reports
	scripts/setup bench
	go test -tags vm -run '^$$' -bench . -benchtime 1x -timeout 2h -p 1 $(TESTFLAGS) ./e2e ./internal/agent/modelproxy

# These flags skip the benchmarks that boot no VM.
KVM_BENCHMARKS := -test.short -test.timeout 3h -test.run '^$$' -test.bench . -test.benchtime 1x \
	-test.skip 'Dashboard|E2BTransfer|Fleet|ImagePull|Plan'

bench-kvm: ## Check that the benchmarks work on KVM, at a small size, inside an emulated host
	scripts/setup bench
	scripts/setup hosts
	scripts/on-debian emulated amd64 "cd e2e; VIVARIUM_ACCEL=kvm ./e2e.test -prebuilt $(KVM_BENCHMARKS)"

soak: ## Apply and kill at random, 1,000 times, run 100 tasks through a crash, stop stuck processes, and load the E2B server
	scripts/setup test
	go test -tags vm -v -run 'TestSoak|TestLongManyTasks|TestForcedStop' -timeout 3h ./e2e -slow -cycles 1000 -tasks 100

fuzz: ## Fuzz each parser for FUZZTIME
	scripts/fuzz $(or $(FUZZTIME),30s)

vendor-hash: ## Update nix/package.nix after a change of dependencies
	go test -tags vm ./e2e -run TestVendorHash -update

clean:
	rm -rf bin .cache
