//! Seeded properties of the parsers: good bytes read back, and damaged ones never cause a panic.

mod checks;

use mca_btl_verbs::protocol::Reassembly;
use mca_btl_verbs::protocol::eager_rdma::{self, RingReader, RingWriter};
use mca_btl_verbs::protocol::fabric::{Atomic, Buffer, Remote};
use mca_btl_verbs::protocol::wire::coalesced::{self, Coalesced};
use mca_btl_verbs::protocol::wire::frame::{
    self, Control, Credits, Header, PAYLOAD_OFFSET, RingOffer,
};
use mca_btl_verbs::protocol::wire::handshake::{CmKind, CmMessage, QpInfo};
use mca_btl_verbs::protocol::wire::modex::ModexEntry;
use mca_btl_verbs::protocol::wire::{VERSION, WireError, piece, record};

use self::checks::{Plain, RING_BYTES};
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
    let count = random.within(0..=Credits::MAX);
    let credits = random.pick(&[Credits::receives(count), Credits::ring_units(count)]);
    Header { sequence: random.word() as u16, tag: random.word() as u8, credits }
}

#[test]
fn modex_entries_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let modex_entry = ModexEntry {
            token: random.word(),
            software_atomics: random.percent(50),
            queue_bytes: (0..random.within(1..=8)).map(|_| random.word() as u32).collect(),
            ports: (0..random.within(1..=4))
                .map(|rail| RailSetup::new(random.pick(&Kind::ALL)).port(7, rail))
                .collect(),
        };
        assert_eq!(ModexEntry::decode(&modex_entry.encode()).as_ref(), Ok(&modex_entry));
        modex_entry.encode()
    };
    assert_robust(draw, checks::modex_entry);
}

#[test]
fn another_wire_version_is_named() {
    let error = WireError::Version { ours: VERSION, theirs: 200 };
    assert_eq!(
        (ModexEntry::decode(&[200]), CmMessage::decode(&[200; 56])),
        (Err(error), Err(error))
    );
}

#[test]
fn handshakes_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let message = CmMessage {
            version: VERSION,
            kind: random.pick(&[CmKind::Request, CmKind::Reply, CmKind::Disconnect]),
            role: random.word() as u8,
            token: random.word().into(),
            job: (random.word() as u32).into(),
            rank: (random.word() as u32).into(),
            incarnation: (random.word() as u32).into(),
            serial: (random.word() as u32 | 1).into(),
            answers: (random.word() as u32).into(),
            qp: QpInfo {
                sizes: QpInfo::size_codes(1024, 1 << 30),
                read_depth: 1,
                ..QpInfo::default()
            },
        };
        assert_eq!(CmMessage::decode(&message.encode()), Ok(message));
        message.encode().to_vec()
    };
    assert_robust(draw, checks::handshake);
}

#[test]
fn headers_read_back() {
    for seed in 0..3000 {
        let random = &mut Random::new(seed);
        let header = draw_header(random);
        assert_eq!(Header::decode(header.encode()), header);
        checks::header(&random.word().to_le_bytes());
    }
}

#[test]
fn controls_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let (first, second) = (random.word(), random.word());
        let at = Remote { address: random.word(), key: random.word() as u32 };
        let maybe = random.percent(50).then_some(second);
        let control = random.pick(&[
            Control::ReadyToReceive,
            Control::Disconnect,
            Control::Credits(first as u16, second as u32),
            Control::RingOffer(RingOffer {
                start: at,
                bytes: first,
                has_checksum: maybe.is_some(),
            }),
            Control::Atomic(at, Atomic::FetchAdd(first), second as u16),
            Control::Evict(first as u16),
            Control::MoreReceives(first as u16),
            Control::Atomic(at, Atomic::CompareSwap { compare: first, swap: second }, first as u16),
            Control::AtomicReply(maybe),
        ]);
        assert_eq!(Control::decode(control.encode()), Ok(control));
        control.encode().to_vec()
    };
    assert_robust(draw, checks::control);
}

#[test]
fn coalesced_frames_read_back_or_are_refused() {
    let draw = |random: &mut Random| {
        let messages: Vec<_> = (0..random.within(2..=20)).map(|_| noise(random, 100)).collect();
        let mut frame = Coalesced::new(512).start(7);
        let count = messages.iter().take_while(|message| frame.push(7, [message, &[]])).count();
        let ((tag, bytes), mut read) = (frame.finish(), Vec::new());
        let keep = |message: &[u8]| read.push(message.to_vec());
        let outcome = coalesced::for_each_message(tag, bytes, |tag| (tag == 7).then_some(keep));
        assert_eq!((outcome, &read[..]), (Ok(()), &messages[..count]));
        bytes.to_vec()
    };
    assert_robust(draw, checks::coalesced);
}

#[test]
fn pieces_make_their_messages_in_any_order_or_are_refused() {
    let draw = |random: &mut Random| {
        let frame_bytes = random.within(32..=300);
        let (mut pieces, mut messages) = (Vec::new(), Vec::new());
        for (sender, number) in [(0, 5), (0, 6), (1, 5)] {
            let parts = [noise(random, 600), [noise(random, 600), vec![1]].concat()];
            let cut = piece::cut((7, number), [&parts[0], &parts[1]], frame_bytes);
            pieces.extend(cut.map(|piece| (sender, piece.parts().concat())));
            messages.push((sender, parts.concat()));
        }
        let (mut reassembly, mut read, first) =
            (Reassembly::default(), vec![], pieces[0].1.clone());
        while !pieces.is_empty() {
            let (sender, piece) = pieces.swap_remove(random.below(pieces.len()));
            assert!(piece.len() <= frame_bytes);
            if let Some(message) = reassembly.add(sender, &piece).unwrap() {
                assert_eq!((message.tag, message.payload().as_ptr().addr() % 8), (7, 0));
                read.push((sender, message.payload().to_vec()));
                reassembly.give_buffer(message);
            }
        }
        read.sort();
        messages.sort();
        assert_eq!(read, messages);
        first
    };
    assert_robust(draw, checks::piece);
}

/// A ring's memory after these records have been written to it.
fn written(records: &[(Header, Vec<u8>)], has_checksum: bool) -> Vec<u8> {
    let offer = RingOffer { start: Remote::default(), bytes: RING_BYTES as u64, has_checksum };
    let mut writer = RingWriter::accept(offer, usize::MAX).unwrap();
    let mut memory = vec![0; eager_rdma::buffer_bytes(RING_BYTES)];
    for (header, payload) in records {
        let mut frame = vec![0; frame::buffer_bytes(payload.len())];
        frame[PAYLOAD_OFFSET..][..payload.len()].copy_from_slice(payload);
        let range = record::seal(&mut frame[..], payload.len(), *header, has_checksum);
        let to = writer.advance(payload.len()).plus(range.start);
        memory[to.address as usize..][..range.len()].copy_from_slice(&frame[range]);
    }
    memory
}

#[test]
fn a_record_that_is_written_over_old_bytes_equals_one_that_is_sealed_on_zeroes() {
    let header = Header { sequence: 0xfedc, tag: 0xba, credits: Credits::NONE };
    let noise: Vec<u8> = (1..=255).rev().cycle().take(512).collect();
    for (has_checksum, first, second) in [false, true].into_iter().flat_map(|it| {
        (0..80).flat_map(move |first| (0..176).map(move |second| (it, first, second)))
    }) {
        let payload = &noise[..first + second];
        let mut old = vec![0x55; PAYLOAD_OFFSET + payload.len() + frame::HEADER_BYTES + 12];
        let range = record::write(&mut old, payload.split_at(first).into(), header, has_checksum);
        let sealed = written(&[(header, payload.into())], has_checksum);
        assert_eq!(old[range.clone()], sealed[range.clone()], "{first} and {second}");
        assert_eq!(range.len(), payload.len() + record::framing_bytes(has_checksum));
    }
}

#[test]
fn ring_records_read_back_or_are_refused() {
    for has_checksum in [false, true] {
        let draw = |random: &mut Random| {
            let records = [0, 1, 2, 3]
                .map(|sequence| (Header { sequence, ..draw_header(random) }, noise(random, 900)));
            let memory = written(&records, has_checksum);
            let mut reader = RingReader::new(
                Plain(memory.clone()),
                RING_BYTES,
                has_checksum,
                checks::first_count(),
            );
            for sent in records {
                let (header, payload) = reader.take().unwrap();
                assert_eq!((header, reader.buffer().view(payload.clone())), sent);
            }
            memory
        };
        assert_robust(draw, |bytes| checks::ring(bytes, has_checksum));
    }
}

#[test]
fn a_ring_record_is_not_taken_while_any_of_its_bytes_is_missing() {
    for seed in 0..100 {
        let random = &mut Random::new(seed);
        let record = [(Header { sequence: 0, ..draw_header(random) }, noise(random, 600))];
        let (ordered, checked) = (written(&record, false), written(&record, true));
        for missing in (0..ordered.len()).filter(|&index| ordered[index] != 0) {
            let mut memory = ordered.clone();
            memory[missing..].fill(0);
            let mut reader =
                RingReader::new(Plain(memory), RING_BYTES, false, checks::first_count());
            assert!(
                reader.take().is_none() && reader.check().is_ok(),
                "seed {seed}, from byte {missing}"
            );
        }
        for missing in (0..checked.len()).filter(|&index| checked[index] != 0) {
            let mut memory = checked.clone();
            memory[missing] = 0;
            let mut reader =
                RingReader::new(Plain(memory), RING_BYTES, true, checks::first_count());
            assert!(
                reader.take().is_none() && reader.check().is_ok(),
                "seed {seed}, byte {missing}"
            );
        }
    }
}

#[test]
fn queue_lists_read_back_or_are_refused() {
    let lists = ["S,65536,8,4,2", "P,128,4:P,65536,4", "P,65536,256,192,128:S,128,256,192,128"];
    assert_robust(|random| random.pick(&lists).into(), checks::receive_queues);
}
