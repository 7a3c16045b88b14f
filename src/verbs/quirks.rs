//! The table of what drivers are known to get wrong, and what is done about each case.
//!
//! Whatever is not here comes from asking the device. A provider cannot be asked for its patch
//! level, so a row applies to every version unless the user says that theirs has the fix.

use std::fmt;

#[cfg(test)]
mod tests;

const BROADCOM: u32 = 0x14e4;
const CHELSIO: u32 = 0x1425;
const HUAWEI: u32 = 0x19e5;
const INTEL: u32 = 0x8086;
const MARVELL: u32 = 0x1077;
const SOFT_ROCE: u32 = 0xff_ffff;
const SOFT_IWARP: u32 = 0x62_6d74;

/// The names of the rows that an explicit `max_inline_data` or `software_atomics` also lifts.
pub const INLINE_QUIRK: &str = "inline";
pub const ATOMICS_QUIRK: &str = "atomics";

pub const QUIRKS: &[Quirk] = &[
    Quirk {
        name: "srq",
        applies: |port| port.vendor_id == BROADCOM && port.has_shared_queues,
        correction: Correction::NoSharedQueues,
        reason: "bnxt_re crashes in ibv_poll_cq once a queue pair on a shared queue has stopped",
        fixed_in: Some(
            "64.0, 63.1, 62.1, 61.1, 60.2, 59.2, 58.2, 57.3, 56.4, 55.4, 54.5, 53.6, 52.6, 51.7 \
             and 50.7",
        ),
    },
    Quirk {
        name: ATOMICS_QUIRK,
        applies: |port| port.vendor_id == BROADCOM && port.has_atomics,
        correction: Correction::NoAtomics,
        reason: "bnxt_re's fetch-and-add adds the wrong number",
        fixed_in: Some("47.0, 46.1, 44.3 and 39.5"),
    },
    Quirk {
        name: INLINE_QUIRK,
        applies: |port| port.vendor_id == BROADCOM,
        correction: Correction::MaxInlineBytes(0),
        reason: "since version 47, bnxt_re can damage inline data on its way to the adapter",
        fixed_in: Some("57.0 and 56.1"),
    },
    Quirk {
        name: "flush",
        applies: |port| port.vendor_id == CHELSIO,
        correction: Correction::AvoidFlushes,
        reason: "cxgb4 can lose other queue pairs' completions when it flushes one",
        fixed_in: Some("54.0, 53.1, 50.2, 48.3, 44.7 and 39.9"),
    },
    Quirk {
        name: INLINE_QUIRK,
        applies: |port| port.vendor_id == HUAWEI,
        correction: Correction::MaxInlineBytes(32),
        reason: "hns grants more on HIP09, and then refuses the post",
        fixed_in: Some("46.0, given a recent kernel"),
    },
    // mana can report a vendor of 0.
    Quirk {
        name: INLINE_QUIRK,
        applies: |port| port.pci_driver == "mana",
        correction: Correction::MaxInlineBytes(0),
        reason: "mana grants any inline size, and then ignores the flag",
        fixed_in: None,
    },
    Quirk {
        name: "max_msg_sz",
        applies: |port| port.max_request_bytes == 0,
        correction: Correction::MaxRequestBytes(16 << 20),
        reason: "the port reports a limit of 0, as mana's does on older kernels",
        fixed_in: None,
    },
    Quirk {
        name: "settings",
        applies: |port| port.vendor_id == INTEL,
        correction: Correction::IgnoredSettings(&[
            "ib_timeout",
            "ib_min_rnr_timer",
            "ib_service_level",
        ]),
        reason: "irdma sets its own timers, and takes the priority from btl_verbs_traffic_class",
        fixed_in: None,
    },
    Quirk {
        name: "iwpmd",
        applies: |port| port.is_iwarp && [CHELSIO, INTEL, MARVELL].contains(&port.vendor_id),
        correction: Correction::NeedsPortMapper,
        reason: "the adapter has a TCP stack of its own, on the host's address",
        fixed_in: None,
    },
    Quirk {
        name: "rdmacm",
        applies: |port| port.vendor_id == SOFT_ROCE,
        correction: Correction::DatagramsToo,
        reason: "rxe stops the kernel's queue pair for rdma_cm for good when its link is set down",
        fixed_in: None,
    },
    Quirk {
        name: "connect",
        applies: |port| port.vendor_id == SOFT_IWARP,
        correction: Correction::ConnectInThread,
        reason: "siw's rdma_connect waits for TCP, which tries a silent host for two minutes",
        fixed_in: None,
    },
    Quirk {
        name: "order",
        applies: |port| port.vendor_id == SOFT_IWARP,
        correction: Correction::ReorderCompletions,
        reason: "siw completes a send or a write before an earlier read",
        fixed_in: None,
    },
    Quirk {
        name: "sigpipe",
        applies: |port| port.vendor_id == SOFT_IWARP,
        correction: Correction::DiscardSigpipe,
        reason: "siw raises SIGPIPE in a thread that posts just as the peer resets the connection",
        fixed_in: None,
    },
    // A first queue of 1 MiB spans the offset, and on this device it is not locked memory.
    Quirk {
        name: "cq_size",
        applies: |port| port.vendor_id == SOFT_IWARP,
        correction: Correction::MinCompletions(1 << 15),
        reason: "siw takes a later queue that is mapped at offset 0x90000 for a failure",
        fixed_in: None,
    },
];

pub struct Quirk {
    /// What `btl_verbs_ignore_quirks` calls it. No port has two of one name.
    pub name: &'static str,
    applies: fn(&Identity) -> bool,
    pub correction: Correction,
    pub reason: &'static str,
    /// The first good version of rdma-core in each series. Only such a row can be lifted.
    pub fixed_in: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Correction {
    NoSharedQueues,
    /// The device neither serves atomics nor requests them.
    NoAtomics,
    MaxInlineBytes(usize),
    MaxRequestBytes(u32),
    /// The least size of a rail's main completion queue.
    MinCompletions(usize),
    /// A queue pair that never connected is parked, and any other is stopped after a poll.
    AvoidFlushes,
    ConnectInThread,
    DatagramsToo,
    DiscardSigpipe,
    ReorderCompletions,
    /// Nothing can be done but to name these parameters.
    IgnoredSettings(&'static [&'static str]),
    /// Nothing can be done but to look for the daemon.
    NeedsPortMapper,
}

impl fmt::Display for Correction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSharedQueues => write!(f, "shared receive queues run as per-peer ones"),
            Self::NoAtomics => write!(f, "atomics are done in software"),
            Self::MaxInlineBytes(0) => write!(f, "nothing is sent inline"),
            Self::MaxInlineBytes(bytes) => write!(f, "at most {bytes} bytes are sent inline"),
            Self::MaxRequestBytes(bytes) => write!(f, "transfers are split at {} MiB", bytes >> 20),
            Self::MinCompletions(entries) => {
                write!(f, "the completion queue has {entries} entries or more")
            }
            Self::AvoidFlushes => {
                write!(f, "a queue pair that never connected is kept until finalize")
            }
            Self::DatagramsToo => write!(f, "requests can go by udcm as well"),
            Self::DiscardSigpipe => write!(f, "SIGPIPE is discarded during each post"),
            Self::ReorderCompletions => write!(f, "completions are put back in order"),
            Self::ConnectInThread => write!(f, "each request has a thread of its own"),
            Self::IgnoredSettings(names) => {
                write!(f, "btl_verbs_{} have no effect", names.join(", btl_verbs_"))
            }
            Self::NeedsPortMapper => write!(f, "the host should run the iWARP port mapper"),
        }
    }
}

/// What a port and its device say about themselves.
pub(super) struct Identity {
    pub vendor_id: u32,
    /// Empty for a software device.
    pub pci_driver: String,
    pub is_iwarp: bool,
    pub has_shared_queues: bool,
    pub has_atomics: bool,
    pub max_request_bytes: u32,
}

/// A row that matches a port.
#[derive(Clone, Copy)]
pub struct PortQuirk {
    pub quirk: &'static Quirk,
    /// False if a setting has lifted it.
    pub is_applied: bool,
}

impl fmt::Display for PortQuirk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Quirk { name, correction, reason, fixed_in, .. } = self.quirk;
        match self.is_applied {
            true => write!(f, "quirk {name}: {correction}, because {reason}")?,
            false => write!(f, "quirk {name} is lifted by a setting, although {reason}")?,
        }
        fixed_in.map_or(Ok(()), |versions| write!(f, " (fixed in rdma-core {versions})"))
    }
}

impl fmt::Debug for PortQuirk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The rows that match a port. Those named in `lifted` are not applied, if they have a fix.
pub(super) fn find(port: &Identity, lifted: &[&str]) -> Vec<PortQuirk> {
    let is_lifted = |quirk: &Quirk| quirk.fixed_in.is_some() && lifted.contains(&quirk.name);
    let matching = QUIRKS.iter().filter(|quirk| (quirk.applies)(port));
    matching.map(|quirk| PortQuirk { quirk, is_applied: !is_lifted(quirk) }).collect()
}

/// What a port runs with: its own answers, as its quirks correct them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Corrected {
    pub has_shared_queues: bool,
    pub has_atomics: bool,
    pub max_inline_bytes: usize,
    pub max_request_bytes: u32,
    pub min_completions: usize,
    pub flush_loses_completions: bool,
    pub overtakes_reads: bool,
    pub connect_blocks: bool,
    pub rdmacm_may_stop: bool,
    pub raises_sigpipe: bool,
    /// A device that the kernel runs has no doorbell to map.
    pub posts_by_system_call: bool,
}

impl Corrected {
    pub fn new(port: &Identity, quirks: &[PortQuirk]) -> Self {
        let mut corrected = Self {
            has_shared_queues: port.has_shared_queues,
            has_atomics: port.has_atomics,
            max_inline_bytes: usize::MAX,
            max_request_bytes: port.max_request_bytes,
            min_completions: 0,
            flush_loses_completions: false,
            overtakes_reads: false,
            connect_blocks: false,
            rdmacm_may_stop: false,
            raises_sigpipe: false,
            posts_by_system_call: [SOFT_ROCE, SOFT_IWARP].contains(&port.vendor_id),
        };
        for found in quirks.iter().filter(|found| found.is_applied) {
            match found.quirk.correction {
                Correction::NoSharedQueues => corrected.has_shared_queues = false,
                Correction::NoAtomics => corrected.has_atomics = false,
                Correction::MaxInlineBytes(bytes) => corrected.max_inline_bytes = bytes,
                Correction::MaxRequestBytes(bytes) => corrected.max_request_bytes = bytes,
                Correction::MinCompletions(entries) => corrected.min_completions = entries,
                Correction::AvoidFlushes => corrected.flush_loses_completions = true,
                Correction::DatagramsToo => corrected.rdmacm_may_stop = true,
                Correction::DiscardSigpipe => corrected.raises_sigpipe = true,
                Correction::ReorderCompletions => corrected.overtakes_reads = true,
                Correction::ConnectInThread => corrected.connect_blocks = true,
                Correction::IgnoredSettings(_) | Correction::NeedsPortMapper => {}
            }
        }
        corrected
    }
}
