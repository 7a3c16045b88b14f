//! What must hold of each parser for any bytes. The property tests and the fuzzers share this file.

use std::ops::Range;

use mca_btl_verbs::protocol::eager_rdma::{self, RingReader};
use mca_btl_verbs::protocol::fabric::{Buffer, Remote};
use mca_btl_verbs::protocol::pairing;
use mca_btl_verbs::protocol::wire::frame::{Control, Header, OWN_TAG};
use mca_btl_verbs::protocol::wire::handshake::CmMessage;
use mca_btl_verbs::protocol::wire::modex::{ModexEntry, Name};
use mca_btl_verbs::protocol::wire::{Bytes, WireError, coalesced};
use mca_btl_verbs::protocol::{Count, Reassembly};
use mca_btl_verbs::settings::{parse_receive_queues, receive_queues_text};

pub const RING_BYTES: usize = 4096;

/// Ordinary memory. Any access outside it panics.
pub struct Plain(pub Vec<u8>);

impl Bytes for Plain {
    fn read(&self, offset: usize, into: &mut [u8]) {
        self.0.read(offset, into);
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.0.write(offset, bytes);
    }

    fn zero(&mut self, range: Range<usize>) {
        self.0.zero(range);
    }
}

impl Buffer for Plain {
    type View = Vec<u8>;

    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn view(&self, range: Range<usize>) -> Vec<u8> {
        self.0[range].to_vec()
    }

    fn remote(&self) -> Remote {
        Remote::default()
    }
}

fn padded<const LENGTH: usize>(bytes: &[u8]) -> [u8; LENGTH] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

// Each of these but `header` says whether the parser took the bytes.

pub fn modex_entry(bytes: &[u8]) -> bool {
    let Ok(modex_entry) = ModexEntry::decode(bytes) else { return false };
    assert_eq!(modex_entry.encode(), bytes);
    assert!(modex_entry.ports.iter().all(|port| !port.to_string().contains(char::is_control)));
    let side = (Name::default(), &modex_entry);
    assert!(!pairing::pair(side, side).expect("a process reaches itself").is_empty());
    true
}

pub fn handshake(bytes: &[u8]) -> bool {
    let bytes = padded(bytes);
    CmMessage::decode(&bytes).inspect(|message| assert_eq!(message.encode(), bytes)).is_ok()
}

pub fn header(bytes: &[u8]) {
    let header = Header::decode(padded(bytes));
    assert_eq!(Header::decode(header.encode()), header);
}

pub fn control(bytes: &[u8]) -> bool {
    let Ok(control) = Control::decode(padded(bytes)) else { return false };
    assert_eq!(Control::decode(control.encode()), Ok(control));
    true
}

pub fn coalesced(bytes: &[u8]) -> bool {
    let mut end = 0;
    let check = |message: &[u8]| {
        let start = message.as_ptr().addr() - bytes.as_ptr().addr();
        assert!(start.is_multiple_of(8) && end < start);
        end = start + message.len();
    };
    let outcome = coalesced::for_each_message(OWN_TAG, bytes, |tag| {
        assert_ne!(tag, OWN_TAG);
        Some(check)
    });
    outcome.inspect(|()| assert!(bytes.len() - end < 8)).is_ok()
}

/// Takes a piece twice, so that the second meets a partial message.
pub fn piece(bytes: &[u8]) -> bool {
    let mut reassembly = Reassembly::default();
    let mut add = || {
        let whole = reassembly.add(0, bytes)?;
        assert!(whole.is_none_or(|it| it.tag != OWN_TAG && it.payload().len() <= 2 * bytes.len()));
        Ok::<_, WireError>(())
    };
    add().inspect(|()| _ = add()).is_ok()
}

/// Reads a ring that starts with these bytes.
pub fn ring(bytes: &[u8], has_checksum: bool) -> bool {
    let mut memory = bytes.to_vec();
    memory.resize(eager_rdma::buffer_bytes(RING_BYTES), 0);
    let mut reader = RingReader::new(Plain(memory), RING_BYTES, has_checksum, first_count());
    while let Some((_, payload)) = reader.take() {
        assert!(payload.start.is_multiple_of(8));
        assert!(payload.end < reader.buffer().capacity());
    }
    let read_bytes = reader.dirty_bytes();
    assert!(read_bytes <= RING_BYTES);
    let is_sound = reader.check().is_ok();
    reader.clear();
    assert!(reader.buffer().0[..read_bytes].iter().all(|&byte| byte == 0));
    read_bytes > 0 && is_sound
}

pub fn receive_queues(bytes: &[u8]) -> bool {
    let Ok(queues) = parse_receive_queues(&String::from_utf8_lossy(bytes)) else { return false };
    assert!(queues.is_sorted_by(|a, b| a.message_bytes < b.message_bytes));
    assert_eq!(parse_receive_queues(&receive_queues_text(&queues)), Ok(queues));
    true
}

pub fn first_count() -> Count<Plain> {
    Count::new(Plain(vec![0; 64]), 0)
}
