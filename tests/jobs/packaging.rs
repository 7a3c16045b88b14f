//! Installing, running with no flag from outside the checkout, and uninstalling.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bed::{Bed, Command, Guests, Host, OpenMpi, Output};

use crate::doctor::BTL_VERBS;
use crate::network::BOTH;
use crate::selection::with_no_flag;
use crate::stage::{ALL_SERIES, Cases, HOST_MPI, On, assert_used, program, take_turn};

const BUILD_TIME_LIMIT: Duration = Duration::from_secs(1800);

/// Runs a command that may build, on the host.
fn build(command: Command) -> Output {
    On::Host.bed().run(&command.time_limit(BUILD_TIME_LIMIT)).unwrap().checked().unwrap()
}

fn last_line(output: Output) -> PathBuf {
    output.stdout.lines().last().unwrap().into()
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

/// What `make` runs once it has built, where `mpi` is installed. Another Debian's tree has no Rust.
fn packaging_script(mpi: &OpenMpi, name: &str) -> Command {
    let built = On::Host.bed().fresh_directory().unwrap();
    fs::copy(mpi.plugin().unwrap(), built.join("libmca_btl_verbs.so")).unwrap();
    fs::copy(&*BTL_VERBS, built.join("btl-verbs")).unwrap();
    mpi.command(format!("packaging/{name}")).env("BUILT", built).current_dir(bed::workspace())
}

/// The caller holds the turn.
pub fn install(mpi: &OpenMpi, prefix: &Path, action: &str) {
    build(packaging_script(mpi, "install.sh").arg(action).env("PREFIX", prefix));
}

/// Runs its further arguments once Environment Modules has loaded the installed module file.
pub fn with_module(mpi: &OpenMpi, prefix: &Path) -> Command {
    let installed = prefix.join(format!("share/modulefiles/btl-verbs/openmpi-{}", mpi.version()));
    // Environment Modules finds nothing under a name with brackets.
    let module = On::Host.bed().fresh_directory().unwrap().join("btl-verbs");
    fs::copy(installed, &module).unwrap();
    let load =
        Command::shell(r#". /usr/share/modules/init/sh; "$MODULES_CMD" sh load "$0""#).arg(module);
    let load = load.env("PATH", "/usr/bin:/usr/sbin");
    mpi.command("sh").args(["-ec", &format!("{}\nexec \"$@\"", build(load).stdout), "sh"])
}

#[test]
fn a_staged_install_names_each_file_and_uninstall_leaves_nothing() {
    let _turn = take_turn();
    let stage = On::Host.bed().fresh_directory().unwrap().join("it's a $stage");
    let make =
        |target| make(bed::workspace(), target, &[("DESTDIR", &stage)]).env("PREFIX", "/opt/btl");
    let said = build(make("install")).stdout;
    assert!(said.starts_with("PREFIX is /opt/btl in the environment."), "{said}");
    let prefix = stage.join("opt/btl");
    let files = find(&prefix, "! -type d");
    for file in [
        "bin/btl-verbs",
        "lib/openmpi/mca_btl_verbs.so",
        "share/btl-verbs/roce.conf",
        "share/man/man1/btl-verbs.1",
    ] {
        assert!(files.contains(&format!("./{file}")), "{files:?}");
    }
    for file in files {
        assert!(
            said.contains(&format!("Installed {}/{}", prefix.display(), &file[2..])),
            "{file}: {said}"
        );
    }

    let doctor = HOST_MPI.command(prefix.join("bin/btl-verbs")).arg("doctor").env("HOME", &stage);
    let report = On::Adapter.bed().run(&doctor).unwrap().checked().unwrap().stdout;
    let words = shell_words::split(report.lines().last().unwrap()).unwrap();
    let path = format!("{}/lib/openmpi:SYSTEM_DEFAULT", prefix.display());
    assert!(words.contains(&path), "{report}");

    build(make("uninstall"));
    assert!(!prefix.exists());
}

#[test]
fn the_module_file_keeps_its_prefix_as_text() {
    let _turn = take_turn();
    let prefix = On::Host.bed().fresh_directory().unwrap().join("a [b] $c");
    install(&HOST_MPI, &prefix, "add");
    let shell = with_module(&HOST_MPI, &prefix);
    let path = build(shell.args(["printenv", "OMPI_MCA_mca_base_component_path"])).stdout;
    assert_eq!(path, format!("{}/lib/openmpi:SYSTEM_DEFAULT\n", prefix.display()));
}

#[test]
fn one_install_serves_every_series_with_no_flag_once_its_module_is_loaded() {
    let programs = ALL_SERIES.map(|mpi| program(mpi));
    let _turn = take_turn();
    let bed = On::TwoNodeAdapter.bed();
    let prefix = bed.fresh_directory().unwrap().join("prefix");
    ALL_SERIES.iter().for_each(|mpi| install(mpi, &prefix, "add"));
    for (mpi, program) in ALL_SERIES.iter().zip(programs) {
        let shell = mpi.prepare_launch(with_module(mpi, &prefix), bed).unwrap().current_dir("/");
        let report =
            bed.run(&shell.clone().args(["btl-verbs", "doctor"])).unwrap().checked().unwrap();
        assert!(report.stdout.ends_with("\n  mpirun ./app\n"), "{report}");
        assert!(
            report.stdout.contains(&format!("built for Open MPI {}", mpi.version())),
            "{report}"
        );

        // These are for the bed, whose two nodes are one host. Its coll/han hangs, over TCP too. Its
        // device is not in /sys, so the plug-in does not put itself before libfabric.
        let flags = "--host 127.0.0.2,127.0.0.3 --bind-to none --mca coll ^han \
            --mca btl ^ofi --mca mtl ^ofi";
        let mpirun = shell.arg("mpirun").args(flags.split(' '));
        let job = mpirun.arg(program).args(["count=3", "ping_pong"]);
        let output =
            bed.run(&job.env("OMPI_MCA_btl_verbs_summary", "1")).unwrap().checked().unwrap();
        assert!(!output.stderr.contains("component"), "{output}");
        assert_used(&output.summary().unwrap(), "messages_sent");
    }
    install(&HOST_MPI, &prefix, "remove");
    assert!(!prefix.exists(), "{:?}", find(&prefix, ""));
}

#[test]
#[ignore = "builds the plug-in again"]
fn a_job_runs_over_a_plugin_built_from_a_git_url() {
    let cases = Cases::new("count=3 ping_pong").with(with_no_flag);
    let _turn = take_turn();
    let [source, home] = [(); 2].map(|()| On::Host.bed().fresh_directory().unwrap());
    let url = format!("file://{}", bed::workspace().display());
    build(Command::new("git").args(["clone", &url]).arg(&source));
    // Only the dependencies are reused: the clone's own files are newer than this build.
    let target = source.join("target");
    fs::create_dir(&target).unwrap();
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
    let output = cases.verify(job.run(On::TwoNodeAdapter.bed()).unwrap());
    assert_used(&output.summary().unwrap(), "messages_sent");

    build(make(&source, "uninstall", &variables));
    assert_eq!(find(&home_seen, ""), [""; 0]);
}

/// Installs a package in both guests, runs a job between them, and removes it. `list` prints its files.
fn serves_a_job_with_no_flag(
    bed: &Bed,
    cases: &Cases,
    in_guest: impl Fn(&str) -> Command,
    [add, list, remove]: [&str; 3],
) {
    let run =
        |command: Command| bed.run(&command.current_dir("/")).unwrap().checked().unwrap().stdout;
    BOTH.into_iter().for_each(|host| _ = run(in_guest(add).on(host)));
    let report = run(in_guest("/usr/bin/btl-verbs doctor"));
    assert!(report.ends_with("\n  mpirun ./app\n"), "{report}");
    let job = with_no_flag(cases.job.clone()).without_plugin().current_dir("/").summary();
    assert_used(&cases.verify(job.run(bed).unwrap()).summary().unwrap(), "messages_sent puts");

    let files = run(in_guest(&format!("{list} | grep 'btl.verbs'")).on(Host::First));
    assert!(files.contains("/mca_btl_verbs.so\n"), "{files}");
    run(in_guest(remove));
    let left =
        in_guest(r#"for file; do [ ! -e "$file" ] && [ ! -L "$file" ] || echo "$file"; done"#);
    assert_eq!(run(left.arg("sh").args(files.lines())), "");
}

#[test]
#[ignore = "runs dpkg in guests of its own"]
fn the_debian_package_serves_each_series_with_no_flag_and_removal_leaves_nothing() {
    let all_cases = ALL_SERIES.map(|mpi| Cases::under(mpi, "count=3 ping_pong created_window"));
    let _turn = take_turn();
    let bed = Bed::guests(&Guests::two()).unwrap();
    for (mpi, cases) in ALL_SERIES.iter().zip(all_cases) {
        let package = last_line(build(packaging_script(mpi, "build-deb.sh")));
        let in_guest = |script: &str| {
            let shell = mpi.command("sh").args(["-ec", script]).env("PACKAGE", &package);
            mpi.prepare_launch(shell, &bed).unwrap()
        };
        // The manual's index is not ours, and takes minutes to update under emulation.
        let steps = [
            r#"dpkg --no-triggers --install "$PACKAGE""#,
            "dpkg --listfiles btl-verbs",
            "dpkg --no-triggers --remove btl-verbs",
        ];
        serves_a_job_with_no_flag(&bed, &cases, in_guest, steps);
    }
}

#[test]
#[ignore = "builds everything again"]
fn the_source_archive_builds_an_rpm_with_no_network_and_that_serves_a_job_with_no_flag() {
    let cases = Cases::new("count=3 ping_pong created_window");
    let _turn = take_turn();
    let archive = last_line(build(make(bed::workspace(), "dist", &[])));
    let [top, cargo_home] = [(); 2].map(|()| On::Host.bed().fresh_directory().unwrap());
    let offline =
        Command::new("unshare").args(["--map-root-user", "--net"]).env("CARGO_HOME", cargo_home);
    let rpmbuild = offline.args([
        "rpmbuild",
        "-tb",
        "--nodeps",
        "--define",
        "mpicc /usr/bin/mpicc",
        "--define",
    ]);
    build(rpmbuild.arg(format!("_topdir {}", top.display())).arg(archive));

    let bed = Bed::guests(&Guests::two()).unwrap();
    let in_guest = |script: &str| Command::shell(script).env("TOP", &top);
    // Debian's own packages are not in RPM's database.
    let steps = [
        r#"rpm --install --nodeps "$TOP"/RPMS/*/*.rpm"#,
        "rpm --query --list btl-verbs",
        "rpm --erase btl-verbs",
    ];
    serves_a_job_with_no_flag(&bed, &cases, in_guest, steps);
}
