//! Building for an Open MPI that lacks its internal headers, or that is not supported.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use bed::{OpenMpi, outside};
use tempfile::TempDir;

use crate::one_sided::{ATOMICS, WINDOWS};
use crate::stage::{Cases, On, assert_used, take_turn};

/// `build.rs` as compiled. Running it through cargo would discard the build that other tests use.
fn build_script() -> PathBuf {
    let builds = Path::new(env!("OUT_DIR")).ancestors().nth(2).unwrap();
    let entries = fs::read_dir(builds).unwrap().map(Result::unwrap);
    let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("btl-verbs"));
    let scripts = ours.map(|entry| entry.path().join("build-script-build"));
    let dated =
        scripts.filter_map(|script| Some((script.metadata().ok()?.modified().ok()?, script)));
    dated.max().unwrap().1
}

/// The errors from building for an installation of `version` that has no headers.
fn refusal(version: &str, source: Option<&Path>) -> String {
    let out = TempDir::new().unwrap();
    let mpicc = bed::workspace().join("tests/jobs/files/mpicc-without-headers");
    let mut build = Command::new(build_script());
    build.env("OUT_DIR", out.path()).env("MPICC", mpicc).env("STUB_VERSION", version);
    let output = build.env("OMPI_SOURCE", source.unwrap_or("".as_ref())).output().unwrap();
    assert!(!output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    printed.lines().filter_map(|line| line.strip_prefix("cargo::error=")).collect()
}

#[test]
fn an_unsupported_series_is_refused_by_name() {
    for version in ["6.1.0", "4.0.7", "5.1.0", "4.10.0"] {
        let said = refusal(version, None);
        assert!(said.contains(&format!("Open MPI {version} is not supported")), "{said}");
    }
}

#[test]
fn missing_headers_are_answered_with_what_to_do() {
    let said = refusal("5.0.11", None);
    assert!(said.contains("source of Open MPI 5.0.11, and add OMPI_SOURCE=DIR"), "{said}");
}

#[test]
fn a_source_of_another_series_is_refused_naming_both() {
    let source = TempDir::new().unwrap();
    fs::create_dir_all(source.path().join("opal/mca/btl")).unwrap();
    fs::write(source.path().join("opal/mca/btl/btl.h"), "").unwrap();
    fs::write(source.path().join("VERSION"), "major=4\nminor=1\nrelease=8\n").unwrap();
    let said = refusal("5.0.11", Some(source.path()));
    assert!(said.contains("holds Open MPI 4.1.8") && said.contains("Open MPI 5.0.11"), "{said}");
}

#[test]
fn a_directory_that_is_no_source_is_refused_by_name() {
    let said = refusal("5.0.11", Some("/usr".as_ref()));
    assert!(said.contains("OMPI_SOURCE=/usr is not a source of Open MPI"), "{said}");
}

#[test]
#[ignore = "downloads an Open MPI and a source, and builds for them"]
fn make_install_serves_conda_forge_from_an_unconfigured_source() {
    let turn = take_turn();
    let conda = outside::conda_forge_open_mpi().unwrap();
    let source = outside::open_mpi_5_source().unwrap();
    assert!(!conda.join("include/openmpi/opal").exists(), "it now has its internal headers");
    let mpi = OpenMpi::at_prefix(&conda, Some(&source)).unwrap();
    let prefix = TempDir::new().unwrap();

    let mut make = Command::new("make");
    make.arg("install").current_dir(bed::workspace()).env_remove("MAKEFLAGS");
    make.env("CARGO_TARGET_DIR", mpi.own_target_directory().unwrap());
    make.env("MPICC", conda.join("bin/mpicc")).env("OMPI_SOURCE", &source);
    let output = make.env("PREFIX", prefix.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    drop(turn);

    for on in [On::Adapter, On::SoftRoce] {
        let components = on.bed().fresh_directory().unwrap();
        let name = "mca_btl_verbs.so";
        fs::copy(prefix.path().join("lib/openmpi").join(name), components.join(name)).unwrap();
        let cases =
            Cases::under(&mpi, &format!("count=10 largest=40000 ping_pong {WINDOWS} {ATOMICS}"));
        let job = cases.job.clone().components_in(components).summary();
        let summary = cases.verify(on.run(&job)).summary().unwrap();
        assert_used(&summary, "messages_received puts gets atomics_served");
    }
}
