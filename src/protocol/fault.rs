//! Everything that can go wrong, each with the words that a user reads.

use std::{io, time::Duration};
use thiserror::Error;

use super::{EndpointId, Name, Port, wire::WireError};

/// A verbs or rdma_cm call that failed.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
#[error("{call} failed: {}", io::Error::from_raw_os_error(*.errno))]
pub struct DeviceError {
    pub call: &'static str,
    pub errno: i32,
}

impl DeviceError {
    /// Some drivers look for the peer inside the call, and report there that it cannot be found.
    fn is_of_the_network(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
        let kind = io::Error::from_raw_os_error(self.errno).kind();
        matches!(kind, ConnectionRefused | HostUnreachable | NetworkUnreachable | TimedOut)
    }

    /// Whether something has run out, as it may for only some of a host's ranks.
    pub fn is_shortage(&self) -> bool {
        use libc::{EADDRNOTAVAIL, EAGAIN, EMFILE, ENFILE, ENOMEM, ENOSPC};
        matches!(self.errno, EADDRNOTAVAIL | EAGAIN | EMFILE | ENFILE | ENOMEM | ENOSPC)
    }

    /// Some drivers refuse work for a queue pair that has stopped, where others flush it.
    pub(super) fn is_refused_post(&self) -> bool {
        self.errno == libc::EINVAL && matches!(self.call, "ibv_post_send" | "ibv_post_recv")
    }
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum Status {
    #[error("the queue pair stopped")]
    Flushed,
    #[error("the peer stopped answering (transport retries exceeded)")]
    RetriesExceeded,
    #[error("the peer had no receive buffer")]
    ReceiverNotReady,
    #[error("the peer refused access to its memory")]
    RemoteAccess,
    /// The request was wrong, and would fail again. In the device's words.
    #[error("a work request failed: {0}")]
    Invalid(&'static str),
    /// Any other status, in the device's words.
    #[error("a work request failed: {0}")]
    Other(&'static str),
}

pub type Result<T, E = Fault> = std::result::Result<T, E>;
pub type DeviceResult<T = ()> = Result<T, DeviceError>;

/// Why a peer cannot be used.
#[derive(Clone, Debug, Default, Error, PartialEq, Eq)]
pub enum Fault {
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Completion(#[from] Status),
    /// A connection or device event, in the library's words.
    #[error("{event} (status {status})")]
    Event { event: &'static str, status: i32 },
    #[error("the local device is gone or has failed ({0})")]
    DeviceLost(&'static str),
    #[error("the peer closed the connection without finalizing")]
    Disconnected,
    #[error("the port went down")]
    PortDown,
    #[error("the peer's host has no such process")]
    NotListening,
    #[error("the peer has given this rank up")]
    GivenUp,
    #[error("the peer has started again without finalizing")]
    Restarted,
    #[error(
        "the connection broke under an atomic, which the peer's device may or may not have done"
    )]
    AtomicInDoubt,
    #[error("the peer has finalized")]
    Departed,
    #[default]
    #[error("the connection request was not answered")]
    Unanswered,
    #[error("the peer has stopped answering probes")]
    Silent,
    #[error("the peer has no room for another connection")]
    PeerFull,
    #[error("the peer is closing another connection to make room")]
    PeerEvicting,
    #[error("the peer's completion queue or locked memory cannot take another connection")]
    PeerAtLimit,
    #[error("the completion queue of {entries} entries has no room for another connection")]
    CompletionsFull { entries: usize },
    #[error("{need_bytes} bytes of locked memory are needed, and the limit is {limit_bytes}")]
    Memlock { need_bytes: usize, limit_bytes: usize },
    #[error("the peer sent something invalid: {0}")]
    Wire(#[from] WireError),
    #[error("the peer has no usable port, or has not loaded the plug-in")]
    NoModexEntry,
    #[error("the peer has a different architecture")]
    Architecture,
    #[error("no port here can reach one of the peer's")]
    NoRoute,
    #[error("the peer's device does its atomics, and no port here can request one")]
    NoAtomicRoute,
    #[error("the receive queues hold {ours:?} bytes here and {theirs:?} there")]
    QueuesDiffer { ours: Vec<u32>, theirs: Vec<u32> },
}

pub const RAISE_MEMLOCK: &str =
    "Raise the limit with `ulimit -l unlimited`, in the shell or service that starts the ranks.";

impl Fault {
    /// Whether another queue pair may do what one with this fault could not.
    pub(super) fn is_recoverable(&self) -> bool {
        match self {
            Self::Completion(status) => {
                matches!(status, Status::Flushed | Status::RetriesExceeded | Status::Other(_))
            }
            Self::Device(_) | Self::Event { .. } | Self::DeviceLost(_) | Self::PortDown => true,
            fault => matches!(fault, Self::Disconnected | Self::Silent | Self::Unanswered),
        }
    }

    /// Whether it is what the peer's closing of a queue pair looks like.
    pub(super) fn is_disconnection(&self) -> bool {
        matches!(self, Self::Disconnected | Self::Completion(Status::Flushed))
    }

    /// Whether trying to connect by the same route again would be a waste of time.
    pub(super) fn is_lasting(&self) -> bool {
        let is_at_limit = matches!(self, Self::CompletionsFull { .. } | Self::Memlock { .. });
        is_at_limit || matches!(self, Self::PeerAtLimit | Self::DeviceLost(_) | Self::NoRoute)
    }

    /// Whether a failed attempt to connect may be a link's fault. A link that is down shows as
    /// almost any error, so this names the others: a rejection, and a want of resources.
    pub fn may_be_an_outage(&self) -> bool {
        match self {
            Self::Device(error) => !matches!(error.errno, libc::ECONNREFUSED | libc::ENOMEM),
            Self::Event { event, .. } => *event != "RDMA_CM_EVENT_REJECTED",
            Self::Completion(_) | Self::Unanswered | Self::PortDown => true,
            _ => false,
        }
    }

    /// Whether a request met with silence, as it does when the peer's process is stopped.
    pub(super) fn is_silence(&self) -> bool {
        match self {
            Self::Event { event, .. } => *event == "RDMA_CM_EVENT_UNREACHABLE",
            // An iWARP device that gives up on a request flushes its receives before it says why.
            Self::Unanswered | Self::Completion(Status::Flushed) => true,
            _ => false,
        }
    }

    /// What is most likely to cure it.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Device(error) if error.is_of_the_network() => Self::Unanswered.remedy(),
            Self::Memlock { .. } => RAISE_MEMLOCK,
            Self::Device(_) | Self::PeerFull | Self::PeerEvicting => {
                "On both hosts, check `ulimit -l` with `btl-verbs doctor`, and the device's limits \
                 with `ibv_devinfo -v`."
            }
            Self::PeerAtLimit => {
                "On the peer, raise btl_verbs_cq_size or `ulimit -l`, or use shared or shallower \
                 btl_verbs_receive_queues."
            }
            Self::CompletionsFull { .. } => {
                "Raise btl_verbs_cq_size, or use shared or shallower btl_verbs_receive_queues."
            }
            Self::Completion(Status::RemoteAccess) => {
                "Check that the program keeps a buffer or window until its transfers are complete."
            }
            // On iWARP this can be all that is heard of a peer's exit.
            Self::Completion(Status::Flushed) => {
                "Check that the link is up. Look for an earlier error from the peer."
            }
            Self::Completion(_) | Self::Silent => {
                "Check that the peer is still running and that the link is up. If small messages \
                 pass and large ones fail, a switch has a smaller MTU: set btl_verbs_mtu."
            }
            Self::Event { .. } | Self::Unanswered | Self::NotListening | Self::NoRoute => {
                "Check that the peer is still running, then test the path with `btl-verbs check`. \
                 btl_verbs_if_include and btl_verbs_ipaddr_include choose the ports. If the peer \
                 was only stopped, raise btl_verbs_connect_timeout."
            }
            Self::NoModexEntry => "Run `btl-verbs doctor` on the peer's host.",
            Self::Architecture => "Use another transport between such hosts.",
            Self::DeviceLost(_) => "Check this host's adapter and its kernel log.",
            Self::PortDown => "Check this host's cable, and its port on the switch.",
            Self::Disconnected | Self::GivenUp | Self::Restarted | Self::Departed => {
                "Look for an earlier error from the peer."
            }
            Self::Wire(_) => "Install the same build of btl-verbs on every host.",
            Self::NoAtomicRoute | Self::AtomicInDoubt => {
                "Set btl_verbs_software_atomics=1 on every rank."
            }
            Self::QueuesDiffer { .. } => {
                "Give every rank the same btl_verbs_receive_queues, btl_verbs_eager_limit and \
                 btl_verbs_max_send_size."
            }
        }
    }
}

/// The end of a peer, reported once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub id: EndpointId,
    pub peer: Name,
    pub fault: Fault,
    /// The local rail on which it happened.
    pub rail: usize,
    /// The peer's port, if its modex entry has been read.
    pub remote: Option<Port>,
    /// For how long the connection was being made again, and how the last attempt ended.
    pub recovery: Option<(Duration, Fault)>,
    /// Whether a connection to the peer was ever made.
    pub ever_connected: bool,
    /// Whether a message for the peer was unsent, or a put, get or atomic unfinished. Frames that the
    /// device had taken do not count.
    pub had_work: bool,
    /// If anything that was accepted for the peer is not known to have arrived.
    pub loss: Option<Loss>,
}

/// Work that was accepted for a peer and may not have reached it, where no [`Failure`] says so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    pub peer: Name,
    pub fault: Fault,
}

/// What the user is told of a rail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RailNews {
    /// A connection on `rail` broke, and had a successor on `new_rail` after a `pause`.
    Reconnected {
        rail: usize,
        fault: Fault,
        pause: Duration,
        new_rail: usize,
    },
    FailedBack {
        rail: usize,
    },
}
