//! A frame as eager RDMA writes it: a header of a checksum and a length, the payload, and a footer,
//! which is the frame's own header. It starts on a cache line, and lands on zeroes.
//!
//! Where a device places bytes in order, the footer's last byte, which is never zero, shows that
//! all has arrived. Elsewhere the checksum does. It is the complement of the sum of the length and
//! of every later byte. A byte that has yet to land reads as zero, which can only lower the sum or
//! the checksum, so the two match for a whole record and for no part of one.

use std::ops::Range;

use super::{Bytes, Parts, bytes_in, frame::*};
use crate::simd::{ByteSum, Words, byte_sum};

const CHECKSUM_OFFSET: usize = 2;
const LENGTH_OFFSET: usize = 6;

/// From the start of a record to the start of the next.
pub const fn stride_bytes(payload_bytes: usize) -> usize {
    (PAYLOAD_OFFSET + payload_bytes + HEADER_BYTES + CACHE_LINE_BYTES - 1) & !(CACHE_LINE_BYTES - 1)
}

/// What is written besides the payload.
pub fn framing_bytes(has_checksum: bool) -> usize {
    PAYLOAD_OFFSET + HEADER_BYTES - if has_checksum { CHECKSUM_OFFSET } else { LENGTH_OFFSET }
}

#[inline(always)]
fn checksum(memory: &(impl Bytes + ?Sized), start: usize, payload_bytes: usize) -> u32 {
    let mut first: [u8; CACHE_LINE_BYTES] = memory.array(start);
    first[..PAYLOAD_OFFSET].fill(0);
    let others = (PAYLOAD_OFFSET + payload_bytes + HEADER_BYTES - 1) / CACHE_LINE_BYTES;
    !(payload_bytes as u32 + byte_sum(first, memory.lines(start + CACHE_LINE_BYTES, others)))
}

/// Under 16 bytes, followed by zeroes.
#[inline(always)]
fn words_of(bytes: &[u8]) -> Words {
    let length = bytes.len();
    if length >= 8 {
        let [first, last] = [0, length - 8].map(|at| u64::from_le_bytes(bytes.array(at)));
        return [first, last >> 8 >> (8 * (15 - length))];
    }
    let half_at = |at: usize| u64::from(u32::from_le_bytes(bytes.array(at))) << (8 * at);
    let byte_at = |at: usize| u64::from(bytes[at]) << (8 * at);
    match length {
        0 => [0, 0],
        1..4 => [byte_at(0) | byte_at(length / 2) | byte_at(length - 1), 0],
        _ => [half_at(0) | half_at(length - 4), 0],
    }
}

/// What it sums is what it stores, even if a program changes its data meanwhile.
#[inline(always)]
fn store_and_sum(memory: &mut [u8], offset: usize, words: Words, sum: &mut ByteSum) {
    memory[offset..][..16].copy_from_slice(&sum.add(words));
}

/// It may zero the next 16 bytes.
#[inline(always)]
fn copy_and_sum(memory: &mut [u8], mut offset: usize, bytes: &[u8], sum: &mut ByteSum) {
    // ob1's header and the shortest data need no loop.
    if let 8..16 = bytes.len() {
        return store_and_sum(memory, offset, words_of(bytes), sum);
    }
    let (whole, rest) = bytes.as_chunks::<16>();
    for bytes in whole {
        store_and_sum(memory, offset, [0, 8].map(|at| u64::from_le_bytes(bytes.array(at))), sum);
        offset += 16;
    }
    store_and_sum(memory, offset, words_of(rest), sum);
}

/// Makes a record of a message, and returns what to write. `memory` has 12 bytes past the footer.
///
/// The bytes are summed on their way in, since a load of what several stores have just written waits
/// until they reach the cache.
#[inline(always)]
pub fn write(
    memory: &mut [u8],
    parts: Parts<'_>,
    header: Header,
    has_checksum: bool,
) -> Range<usize> {
    let bytes = bytes_in(parts);
    if !has_checksum {
        memory.write_parts(PAYLOAD_OFFSET, parts);
        return seal(memory, bytes, header, false);
    }
    let mut sum = ByteSum::default();
    sum.add([u32::from_le_bytes(header.encode()).into(), 0]);
    copy_and_sum(memory, PAYLOAD_OFFSET, parts[0], &mut sum);
    copy_and_sum(memory, PAYLOAD_OFFSET + parts[0].len(), parts[1], &mut sum);
    let end = seal(memory, bytes, header, false).end;
    memory.write(CHECKSUM_OFFSET, &(!(bytes as u32 + sum.total())).to_le_bytes());
    CHECKSUM_OFFSET..end
}

/// Makes a record of the payload in `memory`, and returns what to write. The rest of the record's
/// last cache line must be zero if it has a checksum.
#[inline(always)]
pub fn seal(
    memory: &mut (impl Bytes + ?Sized),
    payload_bytes: usize,
    header: Header,
    has_checksum: bool,
) -> Range<usize> {
    let footer = PAYLOAD_OFFSET + payload_bytes;
    memory.write(footer, &header.encode());
    // One more than the payload, so that an empty message differs from no record.
    let length = payload_bytes as u16 + 1;
    memory.write(LENGTH_OFFSET, &length.to_le_bytes());
    if !has_checksum {
        return LENGTH_OFFSET..footer + HEADER_BYTES;
    }
    let checksum = checksum(memory, 0, payload_bytes);
    memory.write(CHECKSUM_OFFSET, &checksum.to_le_bytes());
    CHECKSUM_OFFSET..footer + HEADER_BYTES
}

/// Zero until a record has begun to arrive at `start`.
pub fn length_at(memory: &impl Bytes, start: usize) -> u16 {
    u16::from_le_bytes(memory.array(start + LENGTH_OFFSET))
}

/// The header and the length of the record at `start`, if all of it is there and its stride `fits`.
#[inline(always)]
pub fn read(
    memory: &impl Bytes,
    start: usize,
    has_checksum: bool,
    fits: impl FnOnce(usize) -> bool,
) -> Option<(Header, usize)> {
    let first = u64::from_le_bytes(memory.array(start));
    let length = (first >> (8 * LENGTH_OFFSET)) as u16;
    let bytes = usize::from(length.checked_sub(1)?);
    if !fits(stride_bytes(bytes)) {
        return None;
    }
    // The footer spares a long record being summed again and again as it arrives.
    let footer = || memory.array::<HEADER_BYTES>(start + PAYLOAD_OFFSET + bytes);
    let has_footer = || footer()[HEADER_BYTES - 1] != 0;
    let is_whole = if has_checksum {
        (bytes < CACHE_LINE_BYTES || has_footer())
            && (first >> (8 * CHECKSUM_OFFSET)) as u32 == checksum(memory, start, bytes)
    } else {
        // With a half-placed length that byte was payload; in order, the length is whole by now.
        has_footer() && length_at(memory, start) == length
    };
    if is_whole { Some((Header::decode(footer()), bytes)) } else { None }
}
