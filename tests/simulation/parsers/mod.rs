//! Seeded properties of the parsers: good bytes read back, and damaged ones never cause a panic.

mod checks;

use mca_btl_verbs::protocol::card::{Card, WIRE_VERSION};
use mca_btl_verbs::protocol::fabric::{Atomic, Buffer, Remote};
use mca_btl_verbs::protocol::fault::WireError;
use mca_btl_verbs::protocol::frame::{self, Control, Grant, Header, PAYLOAD_OFFSET, RingOffer};
use mca_btl_verbs::protocol::hello::{Hello, Offer, Step};
use mca_btl_verbs::protocol::pack;
use mca_btl_verbs::protocol::ring::{self, RingReader, RingWriter};

use self::checks::{Bytes, RING_BYTES};
use crate::harness::{Kind, RailSetup, Random};

/// `check` must take what `draw` makes, and must refuse some of it once it is damaged.
fn assert_robust(draw: impl Fn(&mut Random) -> Vec<u8>, check: impl Fn(&[u8]) -> bool) {
    let mut refused = 0;
    for seed in 0..3000 {
        let random = &mut Random::new(seed);
        let mut bytes = draw(random);
        assert!(check(&bytes), "seed {seed}");
        for _ in 0..random.within(1..=3) {
            let index = random.scaled(bytes.len() - 1);
            bytes[index] = random.word() as u8;
        }
        if random.percent(20) {
            bytes.resize(random.below(2 * bytes.len()), 0);
        }
        refused += usize::from(!check(&bytes));
    }
    assert!(refused > 100, "only {refused} were refused");
}

fn noise(random: &mut Random, most_bytes: usize) -> Vec<u8> {
    (0..random.scaled(most_bytes)).map(|_| random.word() as u8).collect()
}

fn draw_header(random: &mut Random) -> Header {
    let count = random.within(0..=Grant::MAX) as u8;
    let grant = random.pick(&[Grant::Receives(count), Grant::RingUnits(count)]);
    Header { sequence: random.word() as u16, tag: random.word() as u8, grant }
}

#[test]
fn cards_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let card = Card {
            token: random.word(),
            software_atomics: random.percent(50),
            queue_bytes: (0..random.within(1..=8)).map(|_| random.word() as u32).collect(),
            ports: (0..random.within(1..=4))
                .map(|rail| RailSetup::new(random.pick(&Kind::ALL)).port(7, rail))
                .collect(),
        };
        assert_eq!(Card::decode(&card.encode()).as_ref(), Ok(&card));
        card.encode()
    };
    assert_robust(draw, checks::card);
}

#[test]
fn another_wire_version_is_named() {
    let error = WireError::Version { ours: WIRE_VERSION, theirs: 200 };
    assert_eq!((Card::decode(&[200]), Hello::decode(&[200; 56])), (Err(error), Err(error)));
}

#[test]
fn handshakes_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let hello = Hello {
            version: WIRE_VERSION,
            step: random.pick(&[Step::Request, Step::Accept, Step::Confirm, Step::HangUp]),
            lane: random.word() as u8,
            token: random.word().into(),
            job: (random.word() as u32).into(),
            rank: (random.word() as u32).into(),
            incarnation: (random.word() as u32).into(),
            serial: (random.word() as u32 | 1).into(),
            answers: (random.word() as u32).into(),
            offer: Offer { mtu_log2: 10, max_request_log2: 30, read_depth: 1, ..Offer::default() },
        };
        assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
        hello.encode().to_vec()
    };
    assert_robust(draw, checks::hello);
}

#[test]
fn headers_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let header = draw_header(random);
        assert_eq!(Header::decode(header.encode()), Ok(header));
        header.encode().to_vec()
    };
    assert_robust(draw, checks::header);
}

#[test]
fn controls_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let (first, second) = (random.word(), random.word());
        let at = Remote { address: random.word(), key: random.word() as u32 };
        let maybe = random.percent(50).then_some(second);
        let control = random.pick(&[
            Control::Greeting,
            Control::Goodbye,
            Control::Credits { receives: first as u16, ring_units: second as u32 },
            Control::RingOffer(RingOffer { start: at, bytes: first, checksum_key: maybe }),
            Control::Atomic(at, Atomic::FetchAdd(first)),
            Control::Atomic(at, Atomic::CompareSwap { compare: first, swap: second }),
            Control::AtomicReply(maybe),
        ]);
        assert_eq!(Control::decode(control.encode()), Ok(control));
        control.encode().to_vec()
    };
    assert_robust(draw, checks::control);
}

#[test]
fn packs_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let messages: Vec<_> = (0..random.within(1..=20)).map(|_| noise(random, 100)).collect();
        let (count, length) = pack::measure(messages.iter().map(Vec::len), 512);
        let mut buffer = Bytes(vec![0xaa; length]);
        pack::write(&mut buffer.0, 7, messages[..count].iter().map(Vec::as_slice));
        let mut read = Vec::new();
        pack::read(&buffer, 0..length, |_, message| read.push(buffer.view(message))).unwrap();
        assert_eq!(read, messages[..count]);
        buffer.0
    };
    assert_robust(draw, checks::pack);
}

/// A ring's memory after these records have been written to it.
fn written(records: &[(Header, Vec<u8>)], checksum_key: Option<u64>) -> Vec<u8> {
    let offer = RingOffer { start: Remote::default(), bytes: RING_BYTES as u64, checksum_key };
    let mut writer = RingWriter::accept(offer).unwrap();
    let mut memory = vec![0; ring::buffer_bytes(RING_BYTES)];
    for (header, payload) in records {
        let mut frame = vec![0; frame::buffer_bytes(payload.len())];
        frame[PAYLOAD_OFFSET..][..payload.len()].copy_from_slice(payload);
        let (range, to) = writer.seal(&mut frame, payload.len(), *header);
        memory[to.address as usize..][..range.len()].copy_from_slice(&frame[range]);
    }
    memory
}

#[test]
fn ring_records_read_back_or_are_refused() {
    for key in [None, Some(7)] {
        let draw = |random: &mut Random| {
            let records = [(); 4].map(|()| (draw_header(random), noise(random, 900)));
            let memory = written(&records, key);
            let mut reader = RingReader::new(Bytes(memory.clone()), RING_BYTES, key);
            for sent in records {
                let record = reader.peek().unwrap().unwrap();
                assert_eq!((record.header, reader.buffer().view(record.payload.clone())), sent);
                reader.consume(&record);
            }
            memory
        };
        assert_robust(draw, |bytes| checks::ring(bytes, key));
    }
}

#[test]
fn a_ring_record_is_not_taken_while_any_of_its_bytes_is_missing() {
    for seed in 0..100 {
        let random = &mut Random::new(seed);
        let record = [(draw_header(random), noise(random, 600))];
        let (ordered, checked) = (written(&record, None), written(&record, Some(seed)));
        for missing in (0..ordered.len()).filter(|&index| ordered[index] != 0) {
            let mut memory = ordered.clone();
            memory[missing..].fill(0);
            let reader = RingReader::new(Bytes(memory), RING_BYTES, None);
            assert!(matches!(reader.peek(), Ok(None)), "seed {seed}, from byte {missing}");
        }
        for missing in (0..checked.len()).filter(|&index| checked[index] != 0) {
            let mut memory = checked.clone();
            memory[missing] = 0;
            let reader = RingReader::new(Bytes(memory), RING_BYTES, Some(seed));
            assert!(matches!(reader.peek(), Ok(None)), "seed {seed}, byte {missing}");
        }
    }
}

#[test]
fn queue_lists_read_back_or_are_refused() {
    let lists = ["S,65536,8,4,2", "P,128,4:P,65536,4", "P,65536,256,192,128:S,128,256,192,128"];
    assert_robust(|random| random.pick(&lists).into(), checks::receive_queues);
}
