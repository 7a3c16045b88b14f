//! What the dynamic loader sees of the plug-in, on every series.

use std::process;

use bed::{Job, OpenMpi};

use crate::stage::{Cases, HOST_MPI, On, every_series, library, take_turn};

const COMPONENT: &str = "mca_btl_verbs_component";

/// Joins a barrier through a `libmpi` that is opened as ctypes opens libraries, with `RTLD_LOCAL`.
const PRIVATE_LIBRARY_BARRIER: &str = "
import ctypes
mpi = ctypes.CDLL('libmpi.so.40', ctypes.RTLD_LOCAL)
world = ctypes.byref(ctypes.c_char.in_dll(mpi, 'ompi_mpi_comm_world'))
assert mpi.MPI_Init(None, None) == mpi.MPI_Barrier(world) == mpi.MPI_Finalize() == 0
";

fn inspect(mpi: &OpenMpi, tool: &str, options: &[&str]) -> String {
    let _turn = take_turn();
    let output = process::Command::new(tool).args(options).arg(mpi.plugin().unwrap()).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[test]
fn only_the_component_is_exported() {
    for mpi in every_series() {
        let exported = inspect(mpi, "nm", &["--dynamic", "--defined-only", "--just-symbols"]);
        assert_eq!(exported.trim(), COMPONENT);
    }
}

/// Otherwise the wrong Open MPI could not load the plug-in far enough to be told so.
#[test]
fn nothing_of_open_mpi_is_bound_at_load() {
    let is_open_mpi_symbol = |word: &str| {
        let prefixes = ["opal_", "ompi_", "mca_", "pmix_", "PMIx_"];
        word != COMPONENT && prefixes.iter().any(|prefix| word.starts_with(prefix))
    };
    for mpi in every_series() {
        let relocations = inspect(mpi, "readelf", &["--relocs", "--wide"]);
        let (lazy, eager): (Vec<_>, Vec<_>) = (relocations.lines())
            .filter(|line| line.split(' ').any(is_open_mpi_symbol))
            .partition(|line| line.contains("JUMP_SLOT"));
        assert!(!lazy.is_empty() && eager.is_empty(), "{}: {eager:#?}", mpi.version());
        assert!(!inspect(mpi, "readelf", &["--dynamic"]).contains("NOW"));
    }
}

#[test]
fn a_library_can_use_mpi_while_it_is_being_loaded() {
    let library = library(&HOST_MPI, "mpi_in_a_constructor.c");
    let load = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).MPI_Finalize()";
    let job = Job::new(&HOST_MPI, "/usr/bin/python3").args(["-S", "-c", load]).arg(library);
    // Soft-iWARP's requests start threads of their own.
    for on in [On::SoftRoce, On::SoftIwarp] {
        let output = on.run(&job.clone().summary()).checked().unwrap();
        assert!(output.summary().unwrap().total("messages_received") >= 2, "{output}");
    }
}

#[test]
fn its_threads_start_in_a_program_with_large_thread_local_data() {
    let data = library(&HOST_MPI, "large_thread_local.c");
    let cases = Cases::under(&HOST_MPI, "ping_pong").with(|job| job.preload(&data));
    assert!(cases.summary(On::SoftIwarp).total("messages_received") >= 2);
}

#[test]
fn it_loads_into_a_program_that_opened_libmpi_privately() {
    for mpi in every_series() {
        let job = Job::new(mpi, "/usr/bin/python3").args(["-c", PRIVATE_LIBRARY_BARRIER]);
        let summary = On::Adapter.run(&job.summary()).checked().unwrap().summary().unwrap();
        assert!(summary.rank(1).counter("messages_received") > 0, "{summary:?}");
    }
}

#[test]
#[ignore = "slow"]
fn a_build_for_another_convertor_or_datatype_is_refused() {
    for mpi in every_series() {
        let shim = library(mpi, "other_layout.c");
        for change in ["opal_convertor_t_class", "opal_datatype_t_class", "convertor_fields"] {
            let job = Cases::under(mpi, "ping_pong").job.preload(&shim).env("OTHER_LAYOUT", change);
            let output = On::Adapter.run(&job.verbs("require", 1));
            assert!(output.stderr.contains("configured differently"), "{change}: {output}");
            assert!(!output.success() && !output.timed_out, "{output}");
        }
    }
}
