//! What a device can do, and how awkwardly it does it.

/// A device's capabilities and habits. Start from a constructor and override fields.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// iWARP's rules: a send that finds no receive ends the connection, the active side sends
    /// first, a send or write completes as it leaves, and a read's buffer needs remote write.
    pub iwarp: bool,
    /// Whether it has shared receive queues.
    pub srq: bool,
    /// Whether it has datagram queue pairs.
    pub datagrams: bool,
    /// Whether it has atomics.
    pub atomics: bool,
    /// The most inline data that a queue pair may ask for.
    pub max_inline_bytes: u32,
    /// The longest message.
    pub max_message_bytes: u32,
    /// The longest gather or scatter list.
    pub max_sges: u32,
    /// The deepest send or receive queue.
    pub max_queue_depth: u32,
    /// The most reads and atomics in flight on a queue pair.
    pub max_reads: u8,
    /// The most queue pairs at once; at most 65,536, for their numbers to fit 24 bits.
    pub max_qps: usize,
    /// The deepest completion queue.
    pub max_cq_depth: u32,
    /// The most regions at once.
    pub max_regions: usize,
    /// The most bytes registered at once.
    pub max_registered_bytes: u64,
    /// A region counts against that in whole pages of this size. With 1, it counts exactly.
    pub page_bytes: u64,
    /// Whether a write's bytes land in ascending order. Otherwise those of its first and last
    /// packets land in random order, over several steps.
    pub writes_in_order: bool,
    /// Whether requests leave only in a step, so that their buffers are read late.
    pub defers_sends: bool,
    /// Whether a buffer that changes between post and completion is a violation.
    pub watches_buffers: bool,
    /// Whether unsignaled requests are acknowledged only in a tick, which saves packets.
    pub delays_acks: bool,
    /// Whether destroying a queue pair removes its unpolled completions. Devices differ.
    pub purges_completions: bool,
    /// Whether stopping or destroying a queue pair loses the completions that wait on its
    /// completion queues behind the first, whichever queue pair they are for.
    pub flush_loses_completions: bool,
    /// Whether, under iWARP's rules, a send or a write completes before an earlier read.
    pub overtakes_reads: bool,
    /// The most packets of each direction that a queue pair transmits in one step.
    pub packets_per_step: u32,
}

impl Profile {
    /// An InfiniBand or RoCE device with every capability and every awkward habit.
    pub const fn infiniband() -> Self {
        Self {
            iwarp: false,
            srq: true,
            datagrams: true,
            atomics: true,
            max_inline_bytes: 512,
            max_message_bytes: 1 << 30,
            max_sges: 30,
            max_queue_depth: 32_768,
            max_reads: 16,
            max_qps: 65_536,
            max_cq_depth: (1 << 22) - 1,
            max_regions: 1 << 24,
            max_registered_bytes: u64::MAX,
            page_bytes: 1,
            writes_in_order: false,
            defers_sends: true,
            watches_buffers: true,
            delays_acks: false,
            purges_completions: true,
            flush_loses_completions: false,
            overtakes_reads: false,
            packets_per_step: 4,
        }
    }

    /// An iWARP device. Like Soft-iWARP it offers shared queues, which it cannot make safe.
    pub const fn iwarp() -> Self {
        Self { iwarp: true, datagrams: false, atomics: false, ..Self::infiniband() }
    }

    /// A device with nothing optional, short messages and one read in flight.
    pub const fn minimal() -> Self {
        Self {
            srq: false,
            datagrams: false,
            atomics: false,
            max_inline_bytes: 0,
            max_message_bytes: 1 << 17,
            max_sges: 1,
            max_reads: 1,
            purges_completions: false,
            ..Self::infiniband()
        }
    }

    /// An InfiniBand device without the habits that cost time.
    pub const fn fast() -> Self {
        Self {
            writes_in_order: true,
            defers_sends: false,
            watches_buffers: false,
            delays_acks: true,
            packets_per_step: 64,
            ..Self::infiniband()
        }
    }
}
