//! Eager RDMA: a ring in the receiver's memory that one sender writes and the receiver polls.
//!
//! A record that crosses the ring's end runs on into slack, so none is ever split. Everything that
//! the sender may write is zero, because bytes are cleared before their credit returns. So old data
//! never passes for a record.

use super::*;

/// A ring's space is credited in this many equal parts.
pub const UNITS: usize = 64;

/// The sizes that both ends derive from an offer.
#[derive(Clone, Copy, Debug)]
struct Shape {
    bytes: usize,
    mask: u32,
    max_stride_bytes: usize,
    has_checksum: bool,
}

impl Shape {
    fn new(bytes: usize, has_checksum: bool) -> Self {
        let (mask, max_stride_bytes) = (bytes as u32 - 1, (bytes / 4).min(32 << 10));
        Self { bytes, mask, max_stride_bytes, has_checksum }
    }

    fn offset(self, position: u64) -> usize {
        (position as u32 & self.mask) as usize
    }
}

/// The memory that a ring of `ring_bytes` takes, with its slack.
pub fn buffer_bytes(ring_bytes: usize) -> usize {
    ring_bytes + Shape::new(ring_bytes, false).max_stride_bytes
}

/// The sender's end. Positions count bytes from the first record, and never wrap.
#[derive(Clone, Copy, Debug)]
pub struct RingWriter {
    shape: Shape,
    start: Remote,
    written: u64,
    credited: u64,
}

impl RingWriter {
    /// A frame of more than `max_checksum_bytes` is left to SEND if it would need a checksum.
    pub fn accept(offer: RingOffer, max_checksum_bytes: usize) -> Result<Self, WireError> {
        let bytes = usize::try_from(offer.bytes).unwrap_or(0);
        if !bytes.is_power_of_two() || !RING_BYTES_RANGE.contains(&bytes) {
            return Err(WireError::Bad("ring size"));
        }
        let mut shape = Shape::new(bytes, offer.has_checksum);
        if offer.has_checksum {
            let stride_bytes = record::stride_bytes(max_checksum_bytes.min(bytes));
            shape.max_stride_bytes = shape.max_stride_bytes.min(stride_bytes);
        }
        Ok(Self { shape, start: offer.start, written: 0, credited: 0 })
    }

    pub fn has_checksum(&self) -> bool {
        self.shape.has_checksum
    }

    pub fn max_payload_bytes(&self) -> usize {
        self.shape.max_stride_bytes - PAYLOAD_OFFSET - HEADER_BYTES
    }

    /// Whether there is room for a payload now, if it is small enough for this ring at all.
    pub fn has_room(&self, payload_bytes: usize) -> Option<bool> {
        let is_small_enough = payload_bytes <= self.max_payload_bytes();
        is_small_enough.then(|| record::stride_bytes(payload_bytes) <= self.free_bytes())
    }

    pub fn free_bytes(&self) -> usize {
        self.shape.bytes - (self.written - self.credited) as usize
    }

    /// Takes the room for a record, and says where that starts.
    pub fn advance(&mut self, payload_bytes: usize) -> Remote {
        let start = self.start.plus(self.shape.offset(self.written));
        self.written += record::stride_bytes(payload_bytes) as u64;
        start
    }

    pub fn credit(&mut self, units: usize) -> Result<(), WireError> {
        let bytes = (units * (self.shape.bytes / UNITS)) as u64;
        if bytes > self.written - self.credited {
            return Err(WireError::Bad("ring credit"));
        }
        self.credited += bytes;
        Ok(())
    }
}

/// The receiver's end.
pub struct RingReader<B> {
    shape: Shape,
    buffer: B,
    /// Positions, as at the sender's end.
    consumed: u64,
    cleared: u64,
    /// The queue pair's, for the frames that come by SEND too.
    pub count: Count<B>,
}

impl<B: Buffer> RingReader<B> {
    /// `buffer` is zeroed, and has [`buffer_bytes`] for `ring_bytes`.
    pub fn new(buffer: B, ring_bytes: usize, has_checksum: bool, count: Count<B>) -> Self {
        let shape = Shape::new(ring_bytes, has_checksum);
        Self { shape, buffer, consumed: 0, cleared: 0, count }
    }

    pub fn offer(&self) -> RingOffer {
        let Shape { bytes, has_checksum, .. } = self.shape;
        RingOffer { start: self.buffer.remote(), bytes: bytes as u64, has_checksum }
    }

    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    fn length(&self) -> u16 {
        record::length_at(&self.buffer, self.shape.offset(self.consumed))
    }

    /// Whether no record has begun to arrive. This is all that an idle poll costs.
    pub fn is_empty(&self) -> bool {
        self.length() == 0
    }

    fn fits(&self, stride_bytes: usize) -> bool {
        stride_bytes <= self.shape.max_stride_bytes
            && self.dirty_bytes() + stride_bytes <= self.shape.bytes
    }

    /// The header and the payload of the next record, if all of it is there and its turn has come.
    /// It may follow a SEND whose completion has not been polled yet.
    #[inline(always)]
    pub fn take(&mut self) -> Option<(Header, Range<usize>)> {
        let (start, has_checksum) = (self.shape.offset(self.consumed), self.shape.has_checksum);
        let (header, bytes) = record::read(&self.buffer, start, has_checksum, |it| self.fits(it))?;
        if header.sequence != self.count.frames() {
            return None;
        }
        self.count.add_frame();
        self.consumed += record::stride_bytes(bytes) as u64;
        Some((header, start + PAYLOAD_OFFSET..start + PAYLOAD_OFFSET + bytes))
    }

    /// Refuses a record that can never be taken. A length that is half placed is only too small.
    pub fn check(&self) -> Result<(), WireError> {
        let bytes = usize::from(self.length()).checked_sub(1);
        let is_old = self.dirty_bytes() == self.shape.bytes;
        let is_sound = is_old || bytes.is_none_or(|bytes| self.fits(record::stride_bytes(bytes)));
        if is_sound { Ok(()) } else { Err(WireError::Bad("ring record")) }
    }

    /// Consumed, and not yet cleared.
    pub fn dirty_bytes(&self) -> usize {
        (self.consumed - self.cleared) as usize
    }

    /// Clearing waits for an idle poll while it can, to stay out of the way of a reply.
    pub fn has_unit_to_clear(&self) -> bool {
        self.dirty_bytes() * UNITS >= self.shape.bytes
    }

    pub fn is_filling(&self) -> bool {
        self.dirty_bytes() * 8 >= self.shape.bytes
    }

    /// Clears every consumed record, and says how many units that frees. Nobody may be reading one.
    pub fn clear(&mut self) -> usize {
        let (shape, start) = (self.shape, self.shape.offset(self.cleared));
        let wrapped_bytes = (start + self.dirty_bytes()).saturating_sub(shape.bytes);
        // The record that crossed the end ran no further than this into the slack.
        let end = (start + self.dirty_bytes()).min(shape.bytes + shape.max_stride_bytes);
        self.buffer.zero(start..end);
        self.buffer.zero(0..wrapped_bytes);
        let units = |position: u64| position as usize / (shape.bytes / UNITS);
        units(self.consumed) - units(mem::replace(&mut self.cleared, self.consumed))
    }
}
