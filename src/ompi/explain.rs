//! The words for a peer or a buffer that cannot be used. Each names both ends and a remedy.

use std::sync::Once;

use super::modex;
use super::report::{self, own_process};
use crate::protocol::{DeviceError, Failure, Fault, Loss, ModexEntry, Name, Port, RailNews};
use crate::{rcache::Refusal, verbs::memlock_limit_bytes};

const CHECK_PEER: &str = "Check that the peer ran to its end and that the link is up. \
    btl_verbs_close_timeout sets how long finalize waits for a silent peer.";

fn who(name: Name) -> String {
    let own = own_process();
    let host = if name == own.name { own.host } else { modex::host_of(name) };
    let job = if name.job == own.name.job { "" } else { " of another job" };
    format!("rank {}{job} on {host}", name.rank)
}

fn list(ports: &[Port]) -> String {
    ports.iter().map(Port::to_string).collect::<Vec<_>>().join(" and ")
}

pub fn out_of_reach(peer: Name, fault: &Fault, ours: &[Port], theirs: Option<&[Port]>) -> String {
    let their_ports = theirs.map(|ports| format!(", port {}", list(ports))).unwrap_or_default();
    let (us, our_ports, them) = (who(own_process().name), list(ours), who(peer));
    let remedy = fault.remedy();
    format!("{us}, port {our_ports}, cannot use RDMA with {them}{their_ports}: {fault}. {remedy}")
}

pub fn failure(failure: &Failure, ours: &ModexEntry) -> String {
    let Failure { peer, fault, rail, remote, recovery, ever_connected, .. } = failure;
    // The entry of a peer that only ever sent to this rank has not been read.
    let their_ports = match remote {
        Some(port) => port.to_string(),
        None => modex::fetch(*peer).map_or("unknown".into(), |entry| list(&entry.ports)),
    };
    let (verb, history) = match ever_connected {
        true => ("lost", "The pair had worked before."),
        false => ("cannot connect to", "The pair has never worked."),
    };
    let (us, our_port, them) = (who(own_process().name), ours.ports[*rail], who(*peer));
    let (mut text, remedy) = (format!("{fault}. {history}"), fault.remedy());
    if let Some((time, last)) = recovery {
        let seconds = time.as_secs_f64();
        text += &format!(" Reconnecting failed after {seconds:.1} s: {last}.");
        if last.may_be_an_outage() {
            text += " To wait out a longer outage, raise btl_verbs_recovery_timeout.";
        }
    }
    format!("{us}, port {our_port}, {verb} {them}, port {their_ports}: {text} {remedy}")
}

/// Makes no call to Open MPI, so the helper may use it.
pub fn tell(news: &[RailNews], ours: &[Port]) {
    report::print(news.iter().map(|it| {
        let own = own_process();
        let text = match it {
            RailNews::Reconnected { rail, fault, pause, new_rail } => {
                let (port, seconds) = (ours[*rail], pause.as_secs_f64());
                let new_port = if new_rail == rail {
                    "the same port".into()
                } else {
                    format!("port {}", ours[*new_rail])
                };
                let cause = if *fault == Fault::Disconnected {
                    "the peer lost the connection".into()
                } else {
                    fault.to_string()
                };
                format!("port {port}: {cause}. Reconnected after {seconds:.1} s on {new_port}.")
            }
            RailNews::FailedBack { rail } => format!("port {} is in use again.", ours[*rail]),
        };
        format!("note: rank {} on {}, {text}", own.name.rank, own.host)
    }));
}

/// For memory that Open MPI cannot do without. It would fail or wait without saying why.
pub fn cannot_register(bytes: usize, what: &str, refusal: Refusal, charged_bytes: usize) {
    let advice = match (refusal, memlock_limit_bytes()) {
        (Refusal::Device(DeviceError { errno: libc::EFAULT | libc::EOPNOTSUPP, .. }), _) => {
            "Such memory cannot be pinned. If it is GPU memory, or a mapping of a device or of a \
             file on disk, copy it to ordinary memory first."
                .into()
        }
        (_, Some(limit_bytes)) => format!(
            "Transfers hold {charged_bytes} bytes, and windows may hold more. The locked-memory \
             limit is {limit_bytes} bytes; `ulimit -l` raises it."
        ),
        (_, None) => "Locked memory is not limited.".into(),
    };
    // It is explained once, however many more refusals it leads to.
    static REFUSAL: Once = Once::new();
    let us = who(own_process().name);
    let text = format!("{us} cannot register {bytes} bytes for {what}: {refusal}. {advice}");
    REFUSAL.call_once(|| report::error(&text));
}

/// Makes no call to Open MPI, so the helper may use it.
pub fn warn_of(losses: &[Loss]) {
    report::print(losses.iter().map(|Loss { peer, fault }| {
        let own = own_process();
        let job = if peer.job == own.name.job { "" } else { " of another job" };
        let remedy = match fault {
            Fault::Departed => "Check that the program receives every message that it sends.",
            _ => CHECK_PEER,
        };
        format!(
            "warning: rank {} on {}: its last messages to rank {}{job} may not have arrived: \
             {fault}. {remedy}",
            own.name.rank, own.host, peer.rank
        )
    }));
}
