//! What an administrator meets in real jobs: openib's settings, typing slips and a stall.

use std::fs;
use std::time::Duration;

use bed::Job;

use crate::stage::{Cases, HOST_MPI, On, every_series, take_turn};

#[test]
fn an_openib_setting_counts_unless_its_twin_is_set_even_in_a_file() {
    let mtu_bytes = |cases: &Cases| {
        let output = cases.verify(On::Adapter.run(&cases.job.clone().summary()));
        output.summary().unwrap().rank(0).ports[0].mtu_bytes
    };
    for mpi in every_series() {
        let old =
            Cases::under(mpi, "count=3 ping_pong").with(|job| job.mca("btl_openib_ib_mtu", 3));
        assert_eq!(mtu_bytes(&old), 1024);

        let file = On::Adapter.bed().fresh_directory().unwrap().join("tune");
        fs::write(&file, "--mca btl_verbs_mtu 2k\n").unwrap();
        let both = old.with(|job| job.mpirun_args(["--tune".as_ref(), file.as_os_str()]));
        assert_eq!(mtu_bytes(&both), 2048);
    }
}

#[test]
fn a_misspelt_name_and_an_absent_device_each_get_one_warning() {
    for mpi in every_series() {
        let file = On::Adapter.bed().fresh_directory().unwrap().join("tune");
        fs::write(&file, "--mca btl_verbs_eager_limt 64k\n").unwrap();
        let cases = Cases::under(mpi, "count=3 ping_pong").set("sumary=1");
        let job = cases.job.clone().verbs("if_include", "soft0:1, mlx5_7");
        let job = job.mpirun_args(["--tune".as_ref(), file.as_os_str()]);
        let output = cases.verify(On::Adapter.run(&job));
        for word in ["is btl_verbs_eager_limit", "is btl_verbs_summary", "mlx5_7"] {
            assert_eq!(output.stderr.matches(word).count(), 1, "{word}: {output}");
        }
    }
}

#[test]
fn a_deadlocked_job_says_what_each_rank_has_pending() {
    const DEADLOCK: &str = "#include <mpi.h>
        int main(void) {
            MPI_Init(0, 0);
            MPI_Barrier(MPI_COMM_WORLD);
            return MPI_Recv(0, 0, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }";
    let _turn = take_turn();
    let source = On::Adapter.bed().fresh_directory().unwrap().join("deadlock.c");
    fs::write(&source, DEADLOCK).unwrap();
    let job = Job::new(&HOST_MPI, HOST_MPI.compile(&[source]).unwrap()).verbs("stall_report", 0.2);
    let running = job.time_limit(Duration::from_secs(30)).start(On::Adapter.bed()).unwrap();
    for text in ["stalled: ", "rank 0: 0 messages queued", "rank 1: 0 messages queued", "credits"] {
        running.wait_for(text).unwrap();
    }
}
