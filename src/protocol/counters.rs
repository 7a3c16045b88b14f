//! Counts of what the transport did, for the summary, MPI_T and tests.

/// A counter's name and meaning, with a way to read it.
pub struct Counter {
    pub name: &'static str,
    pub help: &'static str,
    pub read: fn(&Counters) -> u64,
}

macro_rules! counters {
    ($($name:ident: $help:literal,)*) => {
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct Counters {
            $(#[doc = $help] pub $name: u64,)*
        }

        impl std::ops::AddAssign<&Self> for Counters {
            fn add_assign(&mut self, other: &Self) {
                $(self.$name += other.$name;)*
            }
        }

        pub const COUNTERS: &[Counter] = &[
            $(Counter { name: stringify!($name), help: $help, read: |counters| counters.$name },)*
        ];
    };
}

counters! {
    pinned_bytes: "Bytes now registered for pools, receive queues and rings",
    peak_pinned_bytes: "The most that those have been",
    messages_sent: "Messages handed to the device",
    messages_received: "Messages received",
    sends: "Frames of messages sent with a SEND",
    inline_requests: "Requests whose data went inline",
    ring_writes: "Frames written to a peer's eager ring",
    ring_arrivals: "Frames found in an eager ring",
    ring_fallbacks: "Frames sent with a SEND because the peer's ring was full",
    packs: "Frames that carried several messages",
    packed_messages: "Messages that went in such frames",
    held_messages: "Messages of a burst that were held back for coalescing",
    queued_messages: "Messages that waited for a connection, credits or buffers",
    header_bytes: "Bytes of the transport's own framing sent with messages",
    work_requests: "Requests posted to send queues",
    send_completions: "Completions taken for those requests",
    flushes: "Reads of 8 bytes posted to collect unsignaled requests",
    count_reads: "Reads posted to learn which frames a peer has taken",
    credit_updates: "Frames sent only to return credits",
    credit_stalls: "Times that a message found no credit to send with",
    shared_queue_lows: "Times that a shared receive queue had used every buffer",
    puts: "Puts started",
    gets: "Gets started",
    device_atomics: "Atomics started on a peer's device",
    software_atomics: "Atomics started on a peer's CPU",
    atomics_served: "Atomics done by this process's CPU for a peer",
    loopback_operations: "Puts, gets and atomics on this process's own memory",
    probes: "Reads posted to test a silent connection",
    connections: "Queue pairs that became connected",
    reconnects: "Connections that were made again after they broke",
    failovers: "Those that were made again on another port",
    failbacks: "Connections that were closed to go back to a port that works again",
    evictions: "Connections that were closed to stay within max_connections",
    replayed_frames: "Frames sent again, because the peer had not taken them",
    replay_bytes: "Bytes now kept until peers have taken them",
    open_queue_pairs: "Queue pairs to peers that exist now",
    dropped_handshakes: "Handshake steps dropped as invalid, or as a stranger's",
    registrations: "Ranges of application memory registered",
    open_registrations: "Such registrations that exist now, cached ones included",
    unwatched_buffers: "Buffers that were registered for one transfer, or copied, because their memory could not be watched",
    registration_failures: "Requests to register application memory that were refused",
}
