# The front door. Each target first installs the Debian packages that it needs and lacks.
#
#   MPICC=PATH        the Open MPI to build for (mpicc)
#   OMPI_SOURCE=DIR   its unpacked source, if it was installed without its internal headers
#   PREFIX=DIR        install under DIR instead of ~/.openmpi/components and ~/.local
#   DESTDIR=DIR       put DIR in front of every installed path
#   START=N SEEDS=N   the first seed of `make soak` (0), and how many (100000)
#
# `make bench` has variables of its own, which `cargo run -p bench -- --help` lists.

# Paths reach the recipes through the environment, so that spaces and quotes stay text.
# Not every shell expands the tilde in `make PREFIX=~/dir`.
expand_tilde = $(subst <start>,,$(subst <start>~/,$(HOME)/,<start>$(1)))
$(foreach name,MPICC OMPI_SOURCE PREFIX DESTDIR OSU OSU5 OPENIB PLUGIN OUT,$(if $($(name)), \
	$(eval override $(name) := $$(call expand_tilde,$$(value $(name))))$(eval export $(name))))

export BUILT := $(or $(CARGO_TARGET_DIR),target)/release

C_WARNINGS := -Wall -Wextra -Werror

.PHONY: build demo bench lint test test-full soak install uninstall package
.NOTPARALLEL:

is_built_for_mpicc = grep -qsF \
	"built for $$("$${MPICC:-mpicc}" --showme:version 2>&1 | grep -o 'Open MPI [^ ]*')" \
	"$$BUILT/libmca_btl_verbs.so"

# Cargo cannot see that the same MPICC now means another Open MPI, as after `module load`.
build:
	@tools/install-packages build
	@$(is_built_for_mpicc) || cargo clean --locked --quiet --release --package btl-verbs
	cargo build --locked --release

demo:
	@tools/install-packages build guest
	cargo build --locked --release --lib
	cargo run --locked --quiet --package bed -- demo

bench:
	@tools/install-packages build $(if $(value HOSTS),,guest bench)
	@cargo run --locked --release --package bench -- --osu="$$OSU" --osu5="$$OSU5" \
		--openib="$$OPENIB" --plugin="$$PLUGIN" --stack="$$STACK" \
		--bed="$$BED" --hosts="$$HOSTS" --rounds="$$ROUNDS" --only="$$ONLY" --out="$$OUT"

# build.rs compiles c_glue/ with CFLAGS; the other C files are whole MPI programs.
lint:
	@tools/install-packages build lint
	cargo fmt --all --check
	CFLAGS="$(C_WARNINGS)" cargo clippy --locked --workspace --all-targets -- -D warnings
	git grep -lzE '^#!.*\b(ba)?sh$$' | xargs -0 shellcheck
	git ls-files -z '*.c' ':!c_glue' | xargs -0 -n1 "$${MPICC:-mpicc}" $(C_WARNINGS) -O2 -S -o /dev/null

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
	@packaging/install.sh add

uninstall:
	@packaging/install.sh remove

package: build
	@tools/install-packages package
	@packaging/build-deb.sh "$$BUILT"
