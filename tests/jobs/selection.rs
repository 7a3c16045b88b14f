//! What a job with no flag runs on, and what `ompi_info` says of the plug-in.

use bed::{Job, OpenMpi};

use crate::stage::{Cases, DEBIAN_13_MPI, HOST_MPI, On, assert_used, every_series, take_turn};

pub fn with_no_flag(job: Job) -> Job {
    job.without_mca("pml").without_mca("btl")
}

#[test]
#[ignore = "starts libfabric in guests"]
fn messages_and_windows_pass_libfabric_unless_that_is_asked_for() {
    for mpi in every_series() {
        // Debian 12 and 13 turn libfabric's MTL and BTL off, and Open MPI's own default does not.
        // By default libfabric asks for a longer completion queue than Soft-RoCE has.
        let beside_libfabric = |line| {
            let cases = Cases::under(mpi, line).mca("mtl", "^psm,psm2").mca("pml_base_verbose", 10);
            cases.with(|job| with_no_flag(job).mca("btl", "^usnic").env("FI_UNIVERSE_SIZE", "8"))
        };
        let cases = beside_libfabric("count=3 ping_pong created_window");
        let output = cases.verify(On::TwoGuests.run(&cases.job.clone().summary()));
        for text in ["init returned priority 25", "selected ob1 best priority 26"] {
            assert!(output.stderr.contains(text), "{output}");
        }
        assert_used(&output.summary().unwrap(), "messages_sent puts");

        // MPI_T has every component register before any is opened.
        let cases =
            beside_libfabric("tools count=3 ping_pong").mca("btl_uct_memory_domains", "none");
        let output = On::TwoGuests.run(&cases.job.mca("btl_base_verbose", 10));
        assert!(output.stderr.contains("selected ob1 best priority 26"), "{output}");
        let is_skipped = |name| output.stderr.contains(&format!("ignoring component {name}"));
        assert!(is_skipped("ofi") && !is_skipped("uct"), "{output}");

        let output =
            On::TwoGuests.run(&beside_libfabric("count=3 ping_pong").job.mca("mtl", "ofi"));
        assert!(output.stderr.contains("selected cm best priority 25"), "{output}");
    }
}

#[test]
fn openib_leaves_the_messages_to_the_plugin() {
    let cases = Cases::new("count=100 largest=70000 stream one_large_message");
    let cases = cases.mca("btl", "self,openib,verbs").mca("btl_openib_allow_ib", 1);
    let output = cases.verify(On::Adapter.run(&cases.job.clone().summary()));
    assert!(output.summary().unwrap().rank(0).counter("messages_sent") > 100, "{output}");
}

fn ompi_info(mpi: &OpenMpi, built_for: &OpenMpi) -> String {
    let _turn = take_turn();
    let path =
        format!("{}:SYSTEM_DEFAULT", built_for.plugin().unwrap().parent().unwrap().display());
    let command = mpi.command("ompi_info").env("OMPI_MCA_mca_base_component_path", path);
    let command = command.env("OMPI_MCA_btl_openib_ib_mtu", "3").args(["--parsable", "--all"]);
    let output = On::Host.bed().run(&command).unwrap().checked().unwrap();
    assert!(!output.stderr.contains("verbs"), "{}", output.stderr);
    output.stdout
}

#[test]
fn ompi_info_shows_the_plugins_own_version_and_the_values_that_come_from_openibs_names() {
    for mpi in every_series() {
        let report = ompi_info(mpi, mpi);
        let version = format!("mca:btl:verbs:version:\"component:{}\"", env!("CARGO_PKG_VERSION"));
        for text in [&version, "btl_verbs_mtu:value:3\n", "Now set by btl_openib_ib_mtu"] {
            assert!(report.contains(text), "{}: no {text}", mpi.version());
        }
    }
}

#[test]
fn a_build_is_invisible_to_an_open_mpi_that_it_is_not_for() {
    for (running, built_for) in [(&*HOST_MPI, &*DEBIAN_13_MPI), (&DEBIAN_13_MPI, &HOST_MPI)] {
        assert!(!ompi_info(running, built_for).contains("btl:verbs"));
        let components = built_for.plugin().unwrap().with_file_name("");
        let cases = Cases::under(running, "count=3 ping_pong created_window").with(with_no_flag);
        cases.with(|job| job.components_in(components).summary()).pass(On::Adapter);
    }
}
