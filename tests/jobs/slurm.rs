//! Jobs under Debian's own `slurmctld` and `slurmd`, in two guests.

use std::time::Duration;

use bed::{Command, Guests, outside};

use crate::network::{BOTH, boot};
use crate::packaging::{install, with_module};
use crate::stage::{Cases, HOST_MPI, assert_used, program, take_turn};

#[test]
#[ignore = "starts a cluster in guests of its own"]
fn srun_runs_a_job_with_no_flag_and_doctor_finds_where_its_memlock_limit_is_from() {
    let (cases, program) = (Cases::new("ping_pong created_window"), program(&HOST_MPI));
    let bed = boot(&Guests::two());
    let _turn = take_turn();
    let (packages, prefix) = (outside::slurm_packages().unwrap(), bed.fresh_directory().unwrap());
    install(&HOST_MPI, &prefix, "add");
    for host in BOTH {
        let start = Command::new(bed::workspace().join("tests/jobs/start-slurm.sh")).arg(&packages);
        bed.run(&start.on(host)).unwrap().checked().unwrap();
    }
    let run = |line: &str| {
        let command = with_module(&HOST_MPI, &prefix).args(line.split(' ')).current_dir("/");
        let command =
            command.env("OMPI_MCA_btl_verbs_summary", "1").time_limit(Duration::from_secs(240));
        bed.run(&command).unwrap().checked().unwrap()
    };

    let job =
        format!("srun -N 2 {} count=3 largest=70000 ping_pong created_window", program.display());
    assert_used(&cases.verify(run(&job)).summary().unwrap(), "messages_sent puts");

    let (limited, doctor) = ("prlimit --memlock=4194304:", "btl-verbs doctor");
    for (line, words) in [
        (format!("srun -w guest-b {doctor}"), "slurmd's own locked-memory limit, 8.0 MiB"),
        (format!("{limited} srun -w guest-a {doctor}"), "the shell that submitted it, 4.0 MiB"),
        (format!("{limited} {doctor}"), "a job from this shell would inherit"),
    ] {
        let output = run(&line);
        assert!(output.stdout.contains(words), "{output}");
    }
    assert!(!run(&format!("srun -w guest-a {doctor}")).stdout.contains("Slurm"));
}
