# The front door. Each target first installs the Debian packages that it needs and lacks.
#
#   MPICC=PATH        the Open MPI to build for (mpicc)
#   OMPI_SOURCE=DIR   its unpacked source, if it was installed without its internal headers
#   PREFIX=DIR        install under DIR instead of ~/.openmpi/components and ~/.local. Installing
#                     again with another MPICC adds a build beside the first
#   DESTDIR=DIR       put DIR in front of every installed path
#   START=N SEEDS=N   the first seed of `make soak` (0), and how many (100000)
#
# `make bench` has variables of its own, which `cargo run -p bench -- --help` lists.

prefix_origin := $(if $(PREFIX),$(origin PREFIX))

# Paths reach the recipes through the environment, so that spaces and quotes stay text.
# Not every shell expands the tilde in `make PREFIX=~/dir`.
expand_tilde = $(subst <start>,,$(subst <start>~/,$(HOME)/,<start>$(1)))
$(foreach name,MPICC OMPI_SOURCE PREFIX DESTDIR OSU OSU5 OPENIB PLUGIN OUT,$(if $($(name)), \
	$(eval override $(name) := $$(call expand_tilde,$$(value $(name))))$(eval export $(name))))

export BUILT := $(or $(CARGO_TARGET_DIR),target)/release

C_WARNINGS := -Wall -Wextra -Werror

.PHONY: build demo bench lint test test-full soak install uninstall package dist rpm
.NOTPARALLEL:

ask_mpicc = "$${MPICC:-mpicc}" --showme:$(1) 2>&1
plugin_has = grep -qsF $(1) "$$BUILT/libmca_btl_verbs.so"
is_built_for_mpicc = { $(call plugin_has,"built for $$($(call ask_mpicc,version) | grep -o 'Open MPI [^ ]*')") && \
	$(call plugin_has,"built against $$($(call ask_mpicc,libdirs))."); }
name_prefix = $(if $(filter environment,$(prefix_origin)),echo "PREFIX is $$PREFIX in the environment. 'make $@ PREFIX=' overrides it.")

# Cargo cannot see that the same MPICC now means another Open MPI, as after `module load`.
build:
	@tools/install-packages build
	@$(is_built_for_mpicc) || cargo clean --locked --quiet --release --package btl-verbs
	cargo build --locked --release

demo:
	@tools/install-packages build guest
	cargo build --locked --release --lib
	cargo run --locked --quiet --package bed -- demo

bench_variables := OSU OSU5 OPENIB PLUGIN STACK BED HOSTS ROUNDS ONLY OUT

bench:
	@tools/install-packages build $(if $(value HOSTS),,guest bench)
	@cargo run --locked --release --package bench -- $(foreach name,$(bench_variables),$(if $(value $(name)), \
		--$(shell echo $(name) | tr A-Z a-z)="$$$(name)"))

# build.rs compiles c_glue/ with CFLAGS, and Kbuild the guests' module with -Werror.
# The other C files are whole MPI programs.
lint:
	@tools/install-packages build lint
	cargo fmt --all --check
	CFLAGS="$(C_WARNINGS)" cargo clippy --locked --workspace --all-targets -- -D warnings
	git grep -lzE '^#!.*\b(ba)?sh$$' | xargs -0 shellcheck
	git ls-files -z '*.c' ':!c_glue' ':!tools/bed/kernel' | xargs -0 -n1 "$${MPICC:-mpicc}" $(C_WARNINGS) -O2 -S -o /dev/null
	git ls-files -z '*.py' | xargs -0 flake8 --max-line-length=99
	git ls-files -z '*.py' | xargs -0 mypy --cache-dir=/dev/null --ignore-missing-imports --disallow-untyped-defs

test:
	@tools/install-packages build guest test
	cargo build --locked --release
	cargo test --locked --workspace --no-fail-fast

test-full:
	@tools/install-packages build guest test test-full
	cargo build --locked --release
	cargo test --locked --workspace --no-fail-fast -- --include-ignored

soak:
	@tools/install-packages build
	SEEDS="$${SEEDS:-100000}" \
		cargo test --locked --test simulation -- --ignored --exact seeds::soak --nocapture

# Under sudo, the user's Rust is off the path and the user's own build is what is meant.
install:
	@{ [ -n "$${SUDO_USER-}" ] && $(is_built_for_mpicc); } || $(MAKE) --no-print-directory build
	@$(name_prefix)
	@packaging/install.sh add

uninstall:
	@$(name_prefix)
	@packaging/install.sh remove

package: build
	@tools/install-packages package
	@packaging/build-deb.sh

dist:
	@packaging/build-archive.sh

rpm:
	@tools/install-packages build rpm
	@packaging/build-rpm.sh
