//! The families of adapters that the model can stand in for: their limits and their drivers' faults.
//!
//! A family has every fault that some widely installed version of its provider has, all at once.

use device_model::Profile;

/// What creating a queue pair makes of the inline size that is asked for.
#[derive(Clone, Copy)]
pub enum Grant {
    /// Up to the limit, exactly that.
    Exact,
    /// The rest of the request's last 64-byte block, after a 4-byte length.
    WholeBlocks,
    /// The limit, for any size up to it.
    Limit,
    /// Anything above the limit is lowered in silence.
    Lowered,
    /// Any size, and then a post ignores the inline flag and uses the entry's key.
    Pretended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// A poll follows a null pointer while a queue pair on a shared queue is in the error state.
    PollCrashesAfterSrqStop,
    /// Fetch-and-add adds what an earlier compare-and-swap left in the request's swap field.
    StaleAddend,
    /// An inline request of more than one 16-byte slot arrives with its last byte damaged.
    DamagedInline,
    /// A request with no gather entry takes the length of the one before it in the list.
    InheritedLength,
    /// A post to a queue pair in the error state fails with `EINVAL`.
    RefusesPostsWhenStopped,
    /// Above 32 inline bytes, a post needs a gather entry to have been asked for each 16.
    InlineNeedsEntries,
    /// The acknowledgement timeout is the device's own, whatever is asked for.
    OwnTimeout,
    /// A post fails with the negative of its error number.
    NegativeErrors,
    /// The port reports a `max_msg_sz` of 0.
    NoMessageLimit,
}

pub struct Family {
    pub name: &'static str,
    pub vendor_id: u32,
    pub part_id: u32,
    /// The driver of the PCI function, as sysfs names it.
    pub pci_driver: &'static str,
    pub profile: Profile,
    pub grant: Grant,
    pub faults: &'static [Fault],
}

/// Only mlx5 promises to place a write in order.
const UNORDERED: Profile = Profile { writes_in_order: false, ..Profile::fast() };

/// The first is the default. Where firmware supplies a limit, this is one that has been seen.
pub const FAMILIES: [Family; 7] = [
    // A ConnectX-5. openib tunes itself by the part, and uses no eager RDMA on one it does not know.
    Family {
        name: "mlx5",
        vendor_id: 0x2c9,
        part_id: 4119,
        pci_driver: "mlx5_core",
        profile: Profile { max_inline_bytes: 956, ..Profile::fast() },
        grant: Grant::WholeBlocks,
        faults: &[],
    },
    Family {
        name: "bnxt_re",
        vendor_id: 0x14e4,
        part_id: 0x1750,
        pci_driver: "bnxt_en",
        profile: Profile {
            max_inline_bytes: 96,
            max_sges: 6,
            max_queue_depth: 4351,
            max_cq_depth: 8_388_607,
            max_reads: 126,
            ..UNORDERED
        },
        grant: Grant::Exact,
        faults: &[
            Fault::PollCrashesAfterSrqStop,
            Fault::StaleAddend,
            Fault::DamagedInline,
            Fault::InheritedLength,
            Fault::RefusesPostsWhenStopped,
        ],
    },
    // An E810.
    Family {
        name: "irdma",
        vendor_id: 0x8086,
        part_id: 0x1592,
        pci_driver: "ice",
        profile: Profile {
            srq: false,
            atomics: false,
            max_inline_bytes: 101,
            max_message_bytes: i32::MAX as u32,
            max_sges: 13,
            max_queue_depth: 4063,
            max_cq_depth: 1_048_574,
            max_reads: 127,
            ..UNORDERED
        },
        grant: Grant::Exact,
        faults: &[Fault::OwnTimeout],
    },
    Family {
        name: "cxgb4",
        vendor_id: 0x1425,
        part_id: 0x6407,
        pci_driver: "cxgb4",
        profile: Profile {
            srq: false,
            atomics: false,
            max_inline_bytes: 280,
            max_sges: 4,
            max_queue_depth: 8190,
            max_cq_depth: 65_518,
            max_reads: 32,
            flush_loses_completions: true,
            ..UNORDERED
        },
        grant: Grant::Limit,
        faults: &[Fault::RefusesPostsWhenStopped],
    },
    Family {
        name: "qedr",
        vendor_id: 0x1077,
        part_id: 0x8070,
        pci_driver: "qede",
        profile: Profile {
            max_inline_bytes: 256,
            max_message_bytes: 1 << 31,
            max_sges: 4,
            max_queue_depth: 32_767,
            max_cq_depth: 8_388_480,
            max_reads: 32,
            ..UNORDERED
        },
        grant: Grant::Exact,
        faults: &[Fault::NegativeErrors],
    },
    // A HIP09.
    Family {
        name: "hns",
        vendor_id: 0x19e5,
        part_id: 0xa228,
        pci_driver: "hns3",
        profile: Profile {
            max_inline_bytes: 1024,
            max_message_bytes: 1 << 31,
            max_sges: 64,
            max_cq_depth: 4_194_304,
            max_reads: 128,
            ..UNORDERED
        },
        grant: Grant::Lowered,
        faults: &[Fault::InlineNeedsEntries],
    },
    // Its firmware's limits are not published, so the depths are a guess.
    Family {
        name: "mana",
        vendor_id: 0,
        part_id: 0,
        pci_driver: "mana",
        profile: Profile {
            srq: false,
            atomics: false,
            max_inline_bytes: 0,
            max_message_bytes: 16 << 20,
            max_queue_depth: 16_384,
            max_cq_depth: 16_384,
            ..UNORDERED
        },
        grant: Grant::Pretended,
        faults: &[Fault::NoMessageLimit, Fault::RefusesPostsWhenStopped],
    },
];

impl Family {
    #[inline]
    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    /// The inline size that a queue pair really gets, and the one that the program is told.
    pub fn grant_inline_bytes(&self, asked: u32) -> (u32, u32) {
        let limit = self.profile.max_inline_bytes;
        let real = match self.grant {
            Grant::Exact => asked,
            Grant::WholeBlocks => {
                (u64::from(asked) + 4).next_multiple_of(64).min(u32::MAX.into()) as u32 - 4
            }
            Grant::Limit => asked.max(limit),
            Grant::Lowered => asked.min(limit),
            Grant::Pretended => return (0, asked),
        };
        (real, real)
    }
}
