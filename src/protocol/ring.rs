//! Eager RDMA: a ring in the receiver's memory that one sender writes and the receiver polls.
//!
//! A record starts on a cache line, and is a two-byte length, the payload and a footer: the frame's
//! header, whose last byte is never zero, and a checksum where placement is unordered. A record that
//! crosses the ring's end runs on into slack, so none is ever split.
//!
//! Everything that the sender may write is zero, because bytes are cleared before their credit
//! returns. So old data never passes for a record.

use std::ops::Range;

use xxhash_rust::xxh64::{Xxh64, xxh64};

use super::config::RING_BYTES_RANGE;
use super::fabric::{Buffer, Remote};
use super::fault::WireError;
use super::frame::{CACHE_LINE_BYTES, HEADER_BYTES, Header, PAYLOAD_OFFSET, RingOffer};

const LENGTH_BYTES: usize = 2;
const LENGTH_OFFSET: usize = PAYLOAD_OFFSET - LENGTH_BYTES;
const CHECKSUM_BYTES: usize = 8;

/// A ring's space is credited in this many equal parts.
pub const UNITS: usize = 64;

/// The sizes that both ends derive from an offer.
#[derive(Clone, Copy, Debug)]
struct Shape {
    bytes: usize,
    checksum_key: Option<u64>,
    footer_bytes: usize,
    max_stride_bytes: usize,
}

impl Shape {
    fn new(bytes: usize, checksum_key: Option<u64>) -> Self {
        let footer_bytes = HEADER_BYTES + if checksum_key.is_some() { CHECKSUM_BYTES } else { 0 };
        Self { bytes, checksum_key, footer_bytes, max_stride_bytes: (bytes / 4).min(32 << 10) }
    }

    #[inline]
    fn stride_bytes(self, payload_bytes: usize) -> usize {
        (PAYLOAD_OFFSET + payload_bytes + self.footer_bytes + CACHE_LINE_BYTES - 1)
            & !(CACHE_LINE_BYTES - 1)
    }

    #[inline]
    fn offset(self, position: u64) -> usize {
        position as usize & (self.bytes - 1)
    }

    fn unit_bytes(self) -> u64 {
        (self.bytes / UNITS) as u64
    }
}

/// The memory that a ring of `ring_bytes` takes, with its slack.
pub fn buffer_bytes(ring_bytes: usize) -> usize {
    ring_bytes + Shape::new(ring_bytes, None).max_stride_bytes
}

/// The sender's end. Positions count bytes from the first record, and never wrap.
#[derive(Debug)]
pub struct RingWriter {
    shape: Shape,
    start: Remote,
    written: u64,
    credited: u64,
}

impl RingWriter {
    pub fn accept(offer: RingOffer) -> Result<Self, WireError> {
        let bytes = usize::try_from(offer.bytes).unwrap_or(0);
        if !bytes.is_power_of_two() || !RING_BYTES_RANGE.contains(&bytes) {
            return Err(WireError::Bad("ring size"));
        }
        let shape = Shape::new(bytes, offer.checksum_key);
        Ok(Self { shape, start: offer.start, written: 0, credited: 0 })
    }

    /// Whether a payload is small enough for this ring at all.
    #[inline]
    pub fn suits(&self, payload_bytes: usize) -> bool {
        self.shape.stride_bytes(payload_bytes) <= self.shape.max_stride_bytes
    }

    #[inline]
    pub fn has_room(&self, payload_bytes: usize) -> bool {
        self.shape.stride_bytes(payload_bytes) <= self.free_bytes()
    }

    #[inline]
    pub fn free_bytes(&self) -> usize {
        self.shape.bytes - (self.written - self.credited) as usize
    }

    #[inline]
    pub fn framing_bytes(&self) -> usize {
        LENGTH_BYTES + self.shape.footer_bytes
    }

    /// Makes a record of the payload in `buffer`. Returns what to write, and where.
    #[inline(always)]
    pub fn seal(
        &mut self,
        buffer: &mut [u8],
        payload_bytes: usize,
        header: Header,
    ) -> (Range<usize>, Remote) {
        let footer = PAYLOAD_OFFSET + payload_bytes;
        let mut end = footer + HEADER_BYTES;
        // One more than the payload, so that an empty message differs from no record.
        let length = (payload_bytes + 1) as u16;
        buffer[footer..end].copy_from_slice(&header.encode());
        buffer[LENGTH_OFFSET..PAYLOAD_OFFSET].copy_from_slice(&length.to_le_bytes());
        if let Some(key) = self.shape.checksum_key {
            let checksum = xxh64(&buffer[LENGTH_OFFSET..end], key ^ self.written);
            buffer[end..end + CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
            end += CHECKSUM_BYTES;
        }
        let to = self.start.plus(self.shape.offset(self.written) + LENGTH_OFFSET);
        self.written += self.shape.stride_bytes(payload_bytes) as u64;
        (LENGTH_OFFSET..end, to)
    }

    #[inline]
    pub fn credit(&mut self, units: u32) -> Result<(), WireError> {
        let bytes = u64::from(units) * self.shape.unit_bytes();
        if bytes > self.written - self.credited {
            return Err(WireError::Bad("ring credit"));
        }
        self.credited += bytes;
        Ok(())
    }
}

/// A record that has wholly arrived.
#[derive(Debug)]
pub struct Record {
    pub header: Header,
    pub payload: Range<usize>,
}

/// The receiver's end: `credited <= cleared <= consumed`.
pub struct RingReader<B> {
    shape: Shape,
    buffer: B,
    consumed: u64,
    cleared: u64,
    credited: u64,
    /// How far the last record to cross the ring's end ran into the slack.
    overrun_bytes: usize,
}

impl<B: Buffer> RingReader<B> {
    /// `buffer` is zeroed, and has [`buffer_bytes`] for `ring_bytes`.
    pub fn new(buffer: B, ring_bytes: usize, checksum_key: Option<u64>) -> Self {
        let shape = Shape::new(ring_bytes, checksum_key);
        Self { shape, buffer, consumed: 0, cleared: 0, credited: 0, overrun_bytes: 0 }
    }

    pub fn offer(&self) -> RingOffer {
        let Shape { bytes, checksum_key, .. } = self.shape;
        RingOffer { start: self.buffer.remote(), bytes: bytes as u64, checksum_key }
    }

    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// Whether no record has begun to arrive. This is all that an idle poll costs.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length_at(self.shape.offset(self.consumed)) == 0
            || self.dirty_bytes() == self.shape.bytes
    }

    /// The next record, if all of it is there.
    #[inline(always)]
    pub fn peek(&self) -> Result<Option<Record>, WireError> {
        let start = self.shape.offset(self.consumed);
        let length = self.length_at(start);
        let clean_bytes = self.shape.bytes - self.dirty_bytes();
        if length == 0 || clean_bytes == 0 {
            return Ok(None);
        }
        // A length that is half placed is too small, never too large.
        if self.shape.stride_bytes(length - 1) > self.shape.max_stride_bytes.min(clean_bytes) {
            return Err(WireError::Bad("ring record"));
        }
        let payload = start + PAYLOAD_OFFSET..start + PAYLOAD_OFFSET + length - 1;
        let end = payload.end + HEADER_BYTES;
        let mut last = [0];
        self.buffer.read(end - 1, &mut last);
        // With a half-placed length that byte was payload; in order, the length is whole by now.
        if last == [0] || self.length_at(start) != length {
            return Ok(None);
        }
        if let Some(key) = self.shape.checksum_key
            && !self.checksum_holds(start + LENGTH_OFFSET..end, key)
        {
            return Ok(None);
        }
        let mut header = [0; HEADER_BYTES];
        self.buffer.read(payload.end, &mut header);
        Ok(Some(Record { header: Header::decode(header)?, payload }))
    }

    #[inline]
    fn length_at(&self, start: usize) -> usize {
        let mut length = [0; LENGTH_BYTES];
        self.buffer.read(start + LENGTH_OFFSET, &mut length);
        u16::from_le_bytes(length).into()
    }

    /// Checks a copy. Bytes only ever go from zero to their value, so the ring then matches it.
    #[inline(never)]
    fn checksum_holds(&self, record: Range<usize>, key: u64) -> bool {
        let mut hasher = Xxh64::new(key ^ self.consumed);
        let mut copy = [0; 512];
        for offset in record.clone().step_by(copy.len()) {
            let chunk = &mut copy[..(record.end - offset).min(512)];
            self.buffer.read(offset, chunk);
            hasher.update(chunk);
        }
        let mut checksum = [0; CHECKSUM_BYTES];
        self.buffer.read(record.end, &mut checksum);
        hasher.digest() == u64::from_le_bytes(checksum)
    }

    #[inline]
    pub fn consume(&mut self, record: &Record) {
        let stride = self.shape.stride_bytes(record.payload.len());
        if let Some(overrun) =
            (self.shape.offset(self.consumed) + stride).checked_sub(self.shape.bytes)
        {
            self.overrun_bytes = overrun;
        }
        self.consumed += stride as u64;
    }

    /// Consumed, and not yet cleared.
    #[inline]
    pub fn dirty_bytes(&self) -> usize {
        (self.consumed - self.cleared) as usize
    }

    /// Whether clearing can no longer wait for an idle moment.
    #[inline]
    pub fn is_filling(&self) -> bool {
        self.dirty_bytes() >= self.shape.bytes / 8
    }

    /// Clears every consumed record. Nobody may still be reading one.
    pub fn clear(&mut self) {
        let start = self.shape.offset(self.cleared);
        let end = start + self.dirty_bytes();
        if let Some(wrapped_end) = end.checked_sub(self.shape.bytes) {
            self.buffer.zero(start..self.shape.bytes + self.overrun_bytes);
            self.buffer.zero(self.overrun_bytes..wrapped_end);
        } else {
            self.buffer.zero(start..end);
        }
        self.cleared = self.consumed;
    }

    #[inline]
    pub fn owed_units(&self) -> usize {
        ((self.cleared - self.credited) >> self.shape.unit_bytes().trailing_zeros()) as usize
    }

    #[inline]
    pub fn pay(&mut self, units: usize) {
        self.credited += units as u64 * self.shape.unit_bytes();
    }
}
