# Each target first installs what it lacks, and says so (scripts/setup).
#
#   make run ARGS="--port 6380"    Build and serve, with the data in DIR
#   make cluster                   Run a local cluster of SHARDS with REPLICAS each, from PORT on
#   make build                     Leave the server at target/release/thermocline, its libraries in lib
#   sudo make install              Install that build as a service, under PREFIX (/usr/local)
#   make test                      Run every test
#   make lint                      Check the Rust, shell, Python and JavaScript sources
#   make docs                      Regenerate docs/commands.md from the command table
#   make dist                      Build a .deb and a tarball in target/dist
#   make image                     Build a container image in target/image
#   make bench ARGS=--help         Measure the server beside Redis and Kvrocks
#   make pgo                       Remake the profile that guides the optimizer in build and dist

DIR = data
ARGS =
SHARDS = 3
REPLICAS = 1
PORT = 7000

RELEASE = $(or $(CARGO_TARGET_DIR),target)/release

# See scripts/pgo. The path must be absolute, since cargo compiles each dependency in its own folder.
GUIDED = --config 'build.rustflags = ["-Cprofile-use=$(CURDIR)/server/thermocline.profdata", "-Cllvm-args=-disable-vp"]'

PYTHON_LINTERS = scripts/linters/.venv/bin
NODE_LINTERS = scripts/linters/node_modules/.bin

.PHONY: build install run cluster test lint docs dist image bench pgo
.NOTPARALLEL:

build:
	@scripts/setup build
	cargo build --release -p thermocline $(GUIDED)
	scripts/bundle "$(RELEASE)/thermocline" "$(RELEASE)/thermocline" "$(RELEASE)/lib"

# It builds nothing, since root has neither the builder's toolchain nor its cache.
install:
	scripts/install "$(RELEASE)/thermocline"

run: build
	@mkdir -p "$(DIR)"
	"$(RELEASE)/thermocline" --dir "$(DIR)" $(ARGS)

cluster: build
	@scripts/setup cluster
	@scripts/cluster "$(RELEASE)/thermocline" "$(DIR)/cluster" $(SHARDS) $(REPLICAS) $(PORT) $(ARGS)

test:
	@scripts/setup test
	cargo build -p thermocline
	cargo test --workspace

lint:
	@scripts/setup lint
	cargo fmt --check
	cargo clippy --all-targets -- -D warnings
	shellcheck --external-sources .ci/run scripts/setup scripts/bundle scripts/cluster scripts/install scripts/dist scripts/image \
		scripts/pgo scripts/lib/*.sh scripts/deb/*
	$(PYTHON_LINTERS)/ruff check
	$(PYTHON_LINTERS)/ruff format --check
	$(PYTHON_LINTERS)/mypy --strict --cache-dir target/mypy tests/apps/run tests/apps/common.py
	$(NODE_LINTERS)/node $(NODE_LINTERS)/eslint --config scripts/linters/eslint.config.mjs tests scripts server
	$(NODE_LINTERS)/node $(NODE_LINTERS)/tsc --noEmit --strict --checkJs --target es2022 --module es2022 server/src/app/http/status.mjs

docs:
	@scripts/setup build
	cargo run --quiet -p thermocline --example command_reference

dist:
	@scripts/setup dist
	scripts/dist $(GUIDED)

image: build
	@scripts/setup image
	scripts/image "$(RELEASE)/thermocline" "$(RELEASE)/../image"

bench: build
	@scripts/setup bench
	cargo run --release -p thermocline-tests --bin bench -- $(ARGS)

pgo:
	@scripts/setup pgo
	scripts/pgo
