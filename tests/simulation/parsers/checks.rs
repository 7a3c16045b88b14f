//! What must hold of each parser for any bytes. The property tests and the fuzzers share this file.

use std::ops::Range;

use mca_btl_verbs::protocol::card::{Card, Name};
use mca_btl_verbs::protocol::fabric::{Buffer, Remote};
use mca_btl_verbs::protocol::frame::{Control, Header, OWN_TAG};
use mca_btl_verbs::protocol::hello::Hello;
use mca_btl_verbs::protocol::ring::{self, RingReader};
use mca_btl_verbs::protocol::{pack, pairing};
use mca_btl_verbs::settings::{parse_receive_queues, receive_queues_text};

pub const RING_BYTES: usize = 4096;

/// Ordinary memory. Any access outside it panics.
pub struct Bytes(pub Vec<u8>);

impl Buffer for Bytes {
    type View = Vec<u8>;

    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.0[offset..][..into.len()]);
    }

    fn zero(&mut self, range: Range<usize>) {
        self.0[range].fill(0);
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

// Each of these says whether the parser took the bytes.

pub fn card(bytes: &[u8]) -> bool {
    let Ok(card) = Card::decode(bytes) else { return false };
    assert_eq!(card.encode(), bytes);
    assert!(card.ports.iter().all(|port| !port.to_string().contains(char::is_control)));
    let side = (Name::default(), &card);
    assert!(!pairing::pair(side, side).expect("a process reaches itself").is_empty());
    true
}

pub fn hello(bytes: &[u8]) -> bool {
    let bytes = padded(bytes);
    Hello::decode(&bytes).inspect(|hello| assert_eq!(hello.encode(), bytes)).is_ok()
}

pub fn header(bytes: &[u8]) -> bool {
    let bytes = padded(bytes);
    Header::decode(bytes).inspect(|header| assert_eq!(header.encode(), bytes)).is_ok()
}

pub fn control(bytes: &[u8]) -> bool {
    let Ok(control) = Control::decode(padded(bytes)) else { return false };
    assert_eq!(Control::decode(control.encode()), Ok(control));
    true
}

pub fn pack(bytes: &[u8]) -> bool {
    let mut end = 0;
    let outcome = pack::read(&Bytes(bytes.to_vec()), 0..bytes.len(), |tag, message| {
        assert!(tag != OWN_TAG && message.start.is_multiple_of(8));
        assert!(end < message.start && message.end <= bytes.len());
        end = message.end;
    });
    outcome.inspect(|()| assert_eq!(end, bytes.len())).is_ok()
}

/// Reads a ring that starts with these bytes.
pub fn ring(bytes: &[u8], checksum_key: Option<u64>) -> bool {
    let mut memory = bytes.to_vec();
    memory.resize(ring::buffer_bytes(RING_BYTES), 0);
    let mut reader = RingReader::new(Bytes(memory), RING_BYTES, checksum_key);
    while let Ok(Some(record)) = reader.peek() {
        assert!(record.payload.start.is_multiple_of(8));
        assert!(record.payload.end < reader.buffer().capacity());
        reader.consume(&record);
    }
    let read_bytes = reader.dirty_bytes();
    assert!(read_bytes <= RING_BYTES);
    reader.clear();
    assert!(reader.buffer().0[..read_bytes].iter().all(|&byte| byte == 0));
    read_bytes > 0
}

pub fn receive_queues(bytes: &[u8]) -> bool {
    let Ok(queues) = parse_receive_queues(&String::from_utf8_lossy(bytes)) else { return false };
    assert!(queues.is_sorted_by(|a, b| a.message_bytes < b.message_bytes));
    assert_eq!(parse_receive_queues(&receive_queues_text(&queues)), Ok(queues));
    true
}
