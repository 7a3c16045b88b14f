//! Each file of `mca-params/`, run with `mpirun --tune` on the fabric that it is for.

use bed::{OpenMpi, Summary};
use mca_btl_verbs::settings::names_in;

use crate::stage::{Cases, DEBIAN_13_MPI, HOST_MPI, MIB, On, assert_unused, assert_used};

/// Runs a job, and checks that every setting of the file reached the plug-in.
fn tuned(mpi: &OpenMpi, name: &str, on: On) -> Summary {
    let file = bed::workspace().join("mca-params").join(name);
    let cases =
        Cases::under(mpi, "count=3 largest=200000 ping_pong one_large_message").with(|job| {
            let job = job.mpirun_args(["--tune".as_ref(), file.as_os_str()]).without_mca("pml");
            // On one node the file's own list would choose shared memory.
            let job = if on == On::TwoNodeAdapter { job.without_mca("btl") } else { job };
            // With one rank on each of the bed's nodes, 5.0's coll/han hangs, over TCP too.
            job.mca("coll", "^han").mca("btl_base_verbose", 100).summary()
        });
    let output = cases.verify(on.run(&cases.job));
    let text = std::fs::read_to_string(&file).unwrap();
    for name in
        text.lines().filter(|line| !line.starts_with('#')).flat_map(|it| names_in(it.as_bytes()))
    {
        let is_set =
            |line: &str| line.contains(&format!("{name} = ")) && !line.contains("(default)");
        assert!(output.stderr.lines().any(is_set), "{name} was not applied: {output}");
    }
    assert!(!output.stderr.contains("btl_verbs: warning"), "{output}");
    let summary = output.summary().unwrap();
    assert_used(&summary, "messages_sent");
    summary
}

#[test]
fn the_roce_file_works() {
    assert_used(&tuned(&HOST_MPI, "roce.conf", On::SoftRoce), "gets");
}

#[test]
#[ignore = "slow"]
fn the_iwarp_file_works() {
    assert_used(&tuned(&HOST_MPI, "iwarp.conf", On::SoftIwarp), "gets");
}

#[test]
fn the_infiniband_file_works() {
    let summary = tuned(&HOST_MPI, "infiniband.conf", On::TwoNodeAdapter);
    assert_eq!(summary.rank(0).ports[0].method, "udcm");
}

#[test]
fn the_large_job_file_works_on_every_series() {
    for mpi in [&*HOST_MPI, &*DEBIAN_13_MPI] {
        assert_used(&tuned(mpi, "large-job.conf", On::TwoNodeAdapter), "gets");
    }
}

#[test]
fn the_low_memory_file_pins_under_half_a_mebibyte() {
    let summary = tuned(&HOST_MPI, "low-memory.conf", On::TwoNodeAdapter);
    assert_unused(&summary, "registrations ring_writes");
    assert!(summary.rank(0).counter("peak_pinned_bytes") < MIB / 2, "{summary:?}");
}
