# Build it from the archive of `make dist`:
#
#     rpmbuild -tb --define 'mpicc MPICC[:SOURCE] ...' btl-verbs-VERSION.tar.gz
#
# Each Open MPI gets a plug-in among its own components. SOURCE is the unpacked source of one that was
# installed without its internal headers, as Red Hat's is.
%{!?mpicc: %global mpicc %{_libdir}/openmpi/bin/mpicc}
%global debug_package %{nil}
# The first Open MPI's package and series, if RPM installed it.
%global open_mpi %(set -- %{mpicc}; rpm -qf --qf '%%{NAME} %%{VERSION}' "${1%%%%:*}" 2>/dev/null | \
    awk '$2 ~ /^[0-9]/ { sub(/-devel$/, "", $1); split($2, v, "."); print $1 " >= " v[1] "." v[2] ", " $1 " < " v[1] "." v[2] + 1 }')

Name: btl-verbs
Version: 0.1.0
Release: 1%{?dist}
Summary: RDMA transport for Open MPI on plain verbs
License: BSD-3-Clause
Source0: %{name}-%{version}.tar.gz
# And Rust, which often comes from rustup.
BuildRequires: clang-devel gcc make pkgconfig rdma-core-devel
%if "%{open_mpi}" != ""
Requires: %{open_mpi}
%endif

%description
A plug-in that carries MPI messages and one-sided operations over InfiniBand,
RoCE and iWARP, and a command that diagnoses hosts and tests the fabric.

%prep
%setup -q

%build
cat >stage.sh <<'SCRIPT'
set -euo pipefail
export CARGO_TARGET_DIR=target BUILT=target/release
. packaging/files.sh
for entry; do
    IFS=: read -r MPICC OMPI_SOURCE <<<"$entry"
    export MPICC OMPI_SOURCE
    make build
    put_among_components stage
done
put_command stage%{_prefix}
SCRIPT
bash stage.sh %{mpicc}

%install
mkdir -p %{buildroot}
cp -a stage/. %{buildroot}
find %{buildroot} -name mca_btl_verbs.so -printf '"/%%P"\n' >plugins.list

%files -f plugins.list
%license LICENSE
%doc README.md CHANGELOG.md docs
%{_bindir}/btl-verbs
%{_datadir}/btl-verbs
%{_mandir}/man1/btl-verbs*.1*
