//! Installing, running from outside the checkout, and uninstalling.

use std::path::Path;
use std::time::Duration;

use bed::{Bed, Command, Guests, Host, Output};

use crate::doctor::BTL_VERBS;
use crate::stage::{Cases, HOST_MPI, On, assert_used, take_turn};

const BUILD_TIME_LIMIT: Duration = Duration::from_secs(1200);

/// Runs a command that may build, on the host.
fn build(command: Command) -> Output {
    On::Host.bed().run(&command.time_limit(BUILD_TIME_LIMIT)).unwrap().checked().unwrap()
}

fn make(source: &Path, target: &str, variables: &[(&str, &Path)]) -> Command {
    let variables = variables.iter().map(|(name, path)| format!("{name}={}", path.display()));
    Command::new("make").arg("--silent").arg("-C").arg(source).arg(target).args(variables)
}

/// The paths below a directory, in order.
fn find(directory: &Path, tests: &str) -> Vec<String> {
    let script = format!("find . -mindepth 1 {tests} | LC_ALL=C sort");
    let listing = build(Command::shell(&script).current_dir(directory)).stdout;
    listing.lines().map(Into::into).collect()
}

#[test]
fn a_staged_install_holds_everything_and_uninstall_leaves_nothing() {
    let _turn = take_turn();
    let stage = On::Host.bed().fresh_directory().unwrap().join("it's a $stage");
    let variables = [("DESTDIR", stage.as_path()), ("PREFIX", Path::new("/opt/btl"))];
    build(make(bed::workspace(), "install", &variables));
    let prefix = stage.join("opt/btl");
    let expected = [
        "./bin/btl-verbs",
        "./lib/openmpi/mca_btl_verbs.so",
        "./share/btl-verbs/infiniband.conf",
        "./share/btl-verbs/iwarp.conf",
        "./share/btl-verbs/large-job.conf",
        "./share/btl-verbs/low-memory.conf",
        "./share/btl-verbs/roce.conf",
        "./share/man/man1/btl-verbs.1",
    ];
    assert_eq!(find(&prefix, "-type f"), expected);

    let doctor = HOST_MPI.command(prefix.join("bin/btl-verbs")).arg("doctor").env("HOME", &stage);
    let report = On::Adapter.bed().run(&doctor).unwrap().checked().unwrap().stdout;
    let words = shell_words::split(report.lines().last().unwrap()).unwrap();
    let path = format!("{}/lib/openmpi:SYSTEM_DEFAULT", prefix.display());
    assert!(words.contains(&path), "{report}");

    build(make(bed::workspace(), "uninstall", &variables));
    assert_eq!(find(&prefix, ""), [""; 0]);
}

#[test]
fn the_commands_dependencies_stay_out_of_the_plugin() {
    let _turn = take_turn();
    let symbols = |file: &Path| build(Command::new("nm").arg("--demangle").arg(file)).stdout;
    let (command, plugin) = (symbols(&BTL_VERBS), symbols(&HOST_MPI.plugin().unwrap()));
    for library in ["anyhow::", "clap_builder::", "serde_json::", "shell_words::"] {
        assert!(command.contains(library) && !plugin.contains(library), "{library}");
    }
}

#[test]
#[ignore = "builds the plug-in again"]
fn a_job_runs_over_a_plugin_built_from_a_git_url() {
    let cases = Cases::new("count=3 ping_pong");
    let _turn = take_turn();
    let [source, home] = [(); 2].map(|()| On::Host.bed().fresh_directory().unwrap());
    let url = format!("file://{}", bed::workspace().display());
    build(Command::new("git").args(["clone", &url]).arg(&source));
    // Only the dependencies are reused: the clone's own files are newer than this build.
    let target = source.join("target");
    std::fs::create_dir(&target).unwrap();
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("release");
    if built.exists() {
        build(Command::new("cp").args(["-a".as_ref(), built.as_os_str(), target.as_os_str()]));
    }
    // Staging leaves the real home, which holds the Rust toolchain, to the build.
    let variables = [("DESTDIR", home.as_path())];
    build(make(&source, "install", &variables).env("CARGO_TARGET_DIR", &target));
    let real_home = std::env::home_dir().unwrap();
    let home_seen = home.join(real_home.strip_prefix("/").unwrap());

    let job = cases.job.clone().without_plugin().env("HOME", &home_seen).current_dir("/").summary();
    let output = cases.verify(job.run(On::Adapter.bed()).unwrap());
    assert_used(&output.summary().unwrap(), "messages_sent");

    build(make(&source, "uninstall", &variables));
    assert_eq!(find(&home_seen, ""), [""; 0]);
}

#[test]
#[ignore = "runs dpkg in a guest of its own"]
fn a_job_runs_over_the_debian_package_and_removal_leaves_nothing() {
    let cases = Cases::new("count=3 ping_pong");
    let _turn = take_turn();
    let made = build(make(bed::workspace(), "package", &[])).stdout;
    let package = made.lines().last().unwrap();
    let bed = Bed::guests(&Guests::one()).unwrap();
    let run =
        |command: Command| bed.run(&command.current_dir("/")).unwrap().checked().unwrap().stdout;
    // The manual's index is not ours, and takes minutes to update under emulation.
    run(Command::new("dpkg").args(["--no-triggers", "--install", package]));

    let report = run(Command::new("/usr/bin/btl-verbs").arg("doctor"));
    assert!(
        report.ends_with("mpirun --mca pml ob1 --mca btl self,vader,verbs ./app\n"),
        "{report}"
    );
    let job = cases.job.clone().without_plugin().current_dir("/").summary();
    assert_used(&cases.verify(job.run(&bed).unwrap()).summary().unwrap(), "messages_sent");

    let files = bed.shell(Host::First, "dpkg --listfiles btl-verbs | grep 'btl.verbs'").unwrap();
    assert!(files.contains("/mca_btl_verbs.so\n"), "{files}");
    run(Command::new("dpkg").args(["--no-triggers", "--remove", "btl-verbs"]));
    let left = Command::shell(r#"for file; do [ ! -e "$file" ] || echo "$file"; done"#).arg("sh");
    assert_eq!(run(left.args(files.lines())), "");
}
