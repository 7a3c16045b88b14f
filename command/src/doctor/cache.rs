//! Which memory would stay registered between transfers.

use mca_btl_verbs::rcache::Userfaultfd;

use super::report::Report;
use crate::open_mpi::OpenMpi;

const TOPIC: &str = "cache";

pub fn examine(open_mpi: &OpenMpi, report: &mut Report) {
    match (open_mpi.parameter("mpi_leave_pinned"), Userfaultfd::open()) {
        (Some("false"), _) => {
            report.ok(TOPIC, "mpi_leave_pinned is off, so nothing stays registered");
        }
        (Some("true"), _) => report.warning(
            TOPIC,
            "mpi_leave_pinned is on, so memory that userfaultfd cannot watch stays registered \
             until Open MPI's hooks see it released",
            "Unset it if the program makes raw system calls, remaps buffers or truncates mapped files.",
        ),
        (_, Ok(_)) => report.ok(
            TOPIC,
            "anonymous memory stays registered, watched by userfaultfd; other memory is \
             registered or copied each time",
        ),
        (_, Err(reason)) => report.warning(
            TOPIC,
            format!("{reason}. Each large message is registered or copied"),
            "Allow userfaultfd, on Linux 5.15 or later. Or set mpi_leave_pinned=1 to trust Open MPI's hooks.",
        ),
    }
}
