//! The beds keep their promises. No plug-in is involved, so a failure here is the bed's.

use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use bed::{Adapter, Bed, Command, Driver, Guests, Host, Job, OpenMpi, Result, Summary, workspace};

const MIB: u64 = 1 << 20;

static GUEST: LazyLock<Bed> = LazyLock::new(|| {
    Bed::guests(&Guests { devices: 2, mtu_bytes: 1500, ..Guests::one() }).unwrap()
});

/// Runs `check` on the host and in the guest.
fn everywhere(check: impl Fn(&Bed) -> Result<()>) -> Result<()> {
    check(&Bed::native()?)?;
    check(&GUEST)
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

fn pingpong_over_tcp(mpi: &OpenMpi) -> Result<Job> {
    let program = mpi.compile(&[workspace().join("tools/bench/programs/pingpong.c")])?;
    Ok(Job::new(mpi, program).args(["latency", "8", "5"]).without_plugin().mca("btl", "self,tcp"))
}

#[test]
fn a_command_gets_its_words_unchanged_and_returns_both_streams_and_its_status() -> Result<()> {
    everywhere(|bed| {
        let awkward = "a b 'c' \"$HOME\" `d`;\n*";
        let command = Command::shell(r#"printf %s "$0"; printf %s "$WORD" >&2; exit 7"#);
        let output = bed.run(&command.arg(awkward).env("WORD", awkward))?;
        assert_eq!((&*output.stdout, &*output.stderr, output.status), (awkward, awkward, 7));
        assert!(!output.timed_out);
        Ok(())
    })
}

#[test]
fn a_command_is_ended_at_its_time_limit() -> Result<()> {
    everywhere(|bed| {
        let output =
            bed.run(&Command::shell("sleep 600").time_limit(Duration::from_millis(300)))?;
        assert!(output.timed_out && !output.success(), "{output}");
        Ok(())
    })
}

#[test]
fn commands_run_side_by_side_and_end_when_dropped() -> Result<()> {
    everywhere(|bed| {
        let sleeper = bed.start(&Command::shell("echo $$; exec sleep 600"))?;
        sleeper.wait_for("\n")?;
        let probe = Command::shell(&format!("kill -0 {}", sleeper.stdout()));
        bed.run(&probe)?.checked()?;
        drop(sleeper);
        eventually("the command ended", || !bed.run(&probe).unwrap().success());
        Ok(())
    })
}

#[test]
fn a_guest_has_the_devices_asked_for_and_no_way_out() -> Result<()> {
    let device = GUEST.shell(Host::First, "ibv_devinfo -d rxe1 | tr -d '\t'")?;
    assert!(device.contains("PORT_ACTIVE") && device.contains("active_mtu:1024"), "{device}");
    assert_eq!(GUEST.shell(Host::First, "ls /sys/class/infiniband; nproc")?, "rxe0\nrxe1\n2\n");
    assert_eq!(GUEST.shell(Host::First, "ip route show default")?, "");
    Ok(())
}

/// Each change of the setting patches the scheduler, which the other CPU is running.
#[test]
fn a_guest_outlives_its_kernel_patching_itself() -> Result<()> {
    let _busy = GUEST
        .start(&Command::shell("yes | cat >/dev/null & while ls | cat; do :; done >/dev/null"))?;
    let patch = "for turn in $(seq 500); do
        echo $((turn % 2)) >/proc/sys/kernel/sched_schedstats || exit
    done; echo $turn";
    assert_eq!(GUEST.shell(Host::First, patch)?, "500\n");
    Ok(())
}

#[test]
fn a_guests_kernel_does_without_cmpxchg16b() -> Result<()> {
    let features = GUEST.shell(Host::First, "grep ^flags /proc/cpuinfo")?;
    assert!(features.contains(" cx8 ") && !features.contains(" cx16 "), "{features}");
    Ok(())
}

#[test]
fn a_guests_writes_reach_the_host_only_in_a_fresh_directory() -> Result<()> {
    let (shared, private) = (GUEST.fresh_directory()?, tempfile::tempdir()?);
    let files = [shared.join("file"), private.path().join("file")];
    GUEST.run(&Command::new("touch").args(&files))?.checked()?;
    assert_eq!(files.map(|file| file.exists()), [true, false]);
    Ok(())
}

#[test]
fn jobs_run_on_both_series_of_open_mpi() -> Result<()> {
    let debian13 = OpenMpi::debian13()?;
    assert!(debian13.version().starts_with("5.0."));
    for mpi in [OpenMpi::host()?, debian13] {
        everywhere(|bed| {
            let output = pingpong_over_tcp(&mpi)?.run(bed)?.checked()?;
            assert!(
                output.stdout.starts_with("latency 8 ") && output.stderr.is_empty(),
                "{output}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn ranks_start_in_both_guests_as_the_given_user(bed: &Bed, mpi: &OpenMpi) -> Result<()> {
    let report = "echo $OMPI_COMM_WORLD_RANK $(uname -n) $(id -u) $(ulimit -l) $WORD";
    let job = Job::new(mpi, "sh").args(["-c", report]).ranks(3).env("WORD", "a b");
    let output = job.without_plugin().as_user(8 * MIB).run(bed)?.checked()?;
    let mut lines: Vec<_> = output.stdout.lines().collect();
    lines.sort_unstable();
    let expected =
        ["0 guest-a", "1 guest-a", "2 guest-b"].map(|rank| format!("{rank} 65534 8192 a b"));
    assert_eq!(lines, expected, "{output}");
    pingpong_over_tcp(mpi)?.as_user(8 * MIB).run(bed)?.checked().map(drop)
}

#[test]
fn two_guests_carry_rdma_and_jobs_until_they_die() -> Result<()> {
    let bed = Bed::guests(&Guests { driver: Driver::Siw, devices: 2, ..Guests::two() })?;
    let server = bed.start(&Command::shell("rping -s -C 3 -V -a 198.18.1.2").on(Host::Second))?;
    bed.shell(Host::Second, "until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done")?;
    let pings = bed.shell(Host::First, "rping -c -C 3 -vV -a 198.18.1.2")?;
    assert_eq!(pings.matches("ping data").count(), 3);
    drop(server);

    ranks_start_in_both_guests_as_the_given_user(&bed, &OpenMpi::host()?)?;
    ranks_start_in_both_guests_as_the_given_user(&bed, &OpenMpi::debian13()?)?;

    let orphan = bed.start(&Command::shell("sleep 600").on(Host::Second))?;
    bed.kill(Host::Second)?;
    assert!(orphan.wait().unwrap_err().to_string().contains("the guest died"));
    assert_eq!(bed.shell(Host::First, "uname -n")?, "guest-a\n");

    let crash = bed.shell(Host::First, "echo c >/proc/sysrq-trigger").unwrap_err();
    assert!(crash.to_string().contains("Kernel panic"), "{crash}");
    Ok(())
}

#[test]
fn two_daemons_make_two_nodes_that_share_one_adapter() -> Result<()> {
    let bed = Bed::adapter(Adapter { two_daemons: true, ..Adapter::default() })?;
    for mpi in [OpenMpi::host()?, OpenMpi::debian13()?] {
        let report = "echo $OMPI_COMM_WORLD_LOCAL_SIZE $SOFTWARE_ADAPTER_DIR $LD_PRELOAD";
        let job = Job::new(&mpi, "sh").args(["-c", report]).without_plugin();
        let output = job.run(&bed)?.checked()?;
        let lines: Vec<_> = output.stdout.lines().collect();
        assert!(lines[0].starts_with("1 /dev/shm/") && lines[0] == lines[1], "{output}");
        pingpong_over_tcp(&mpi)?.run(&bed)?.checked()?;
    }
    Ok(())
}

#[test]
fn a_guest_that_cannot_start_says_why() {
    let error = Bed::guests(&Guests { cpus: 9999, ..Guests::one() }).err().expect("too many CPUs");
    assert!(format!("{error:#}").contains("9999"), "{error:#}");
}

fn processes_naming(directory: &Path) -> usize {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let command_lines =
        processes.flat_map(|entry| fs::read_to_string(entry.path().join("cmdline")));
    command_lines.filter(|line| line.contains(directory.to_str().unwrap())).count()
}

#[test]
fn a_guest_and_its_files_go_when_their_owner_is_killed() -> Result<()> {
    let mut owner = process::Command::new(env!("CARGO_BIN_EXE_bed"))
        .args(["run", "--", "sh", "-c", "findmnt -no TARGET share; sleep 600"])
        .stdout(Stdio::piped())
        .spawn()?;
    let first_line = io::BufRead::lines(io::BufReader::new(owner.stdout.take().unwrap())).next();
    let share = PathBuf::from(first_line.expect("the guest boots")?);
    assert!(share.exists() && processes_naming(&share) > 0);
    owner.kill()?;
    owner.wait()?;
    eventually("the guest was gone", || processes_naming(&share) == 0 && !share.exists());
    Ok(())
}

#[test]
fn a_summary_is_sorted_by_rank_whatever_lies_between_its_lines() -> Result<()> {
    let summary = Summary::parse(
        "btl_verbs: rank=1 host=b device=rxe0 port=1 gid=::1 mtu=1024 method=udcm rdma_bytes=5\n\
         btl_verbs: rank=0 host=a puts=2\n\
         something else\n\
         btl_verbs: rank=1 host=b puts=3\n",
    )?;
    assert_eq!(summary.ranks.iter().map(|rank| &*rank.host).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!((summary.rank(0).ports.len(), summary.rank(1).ports[0].mtu_bytes), (0, 1024));
    assert_eq!(summary.total("puts"), 5);
    assert!(Summary::parse("nothing").is_err());
    assert!(Summary::parse("btl_verbs: rank=0 host=a puts=many").is_err());
    Ok(())
}
