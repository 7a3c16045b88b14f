//! Ordinary memory in which inline frames are put together, and then stay for the replay log.
//!
//! Each frame starts a cache line. Its first two bytes, which neither kind of frame sends, say how
//! to read it back.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::*;

const IS_RECORD: u16 = 1 << 15;

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
struct Line([u8; CACHE_LINE_BYTES]);

#[derive(Default)]
pub(super) struct Chunk {
    lines: Box<[Line]>,
    filled_lines: u32,
}

impl Chunk {
    pub fn new(bytes: usize) -> Self {
        Self { lines: vec![Line::new_zeroed(); bytes / CACHE_LINE_BYTES].into(), filled_lines: 0 }
    }

    pub fn capacity(&self) -> usize {
        size_of_val(&*self.lines)
    }

    pub fn filled_bytes(&self) -> usize {
        self.filled_lines as usize * CACHE_LINE_BYTES
    }

    pub fn bytes(&self) -> &[u8] {
        self.lines.as_bytes()
    }

    pub fn emptied(self) -> Self {
        Self { filled_lines: 0, ..self }
    }

    /// Adds a frame, if `room_bytes` are free, and gives those to be filled and labelled.
    #[inline(always)]
    pub fn push(&mut self, room_bytes: usize, payload_bytes: usize) -> Option<&mut [u8]> {
        let first = self.filled_lines as usize;
        let frame =
            self.lines.get_mut(first..first + room_bytes / CACHE_LINE_BYTES)?.as_mut_bytes();
        self.filled_lines += (record::stride_bytes(payload_bytes) / CACHE_LINE_BYTES) as u32;
        Some(frame)
    }

    #[inline(always)]
    pub fn label(frame: &mut [u8], payload_bytes: usize, is_record: bool) {
        let head = payload_bytes as u16 | if is_record { IS_RECORD } else { 0 };
        frame.write(0, &head.to_le_bytes());
    }

    /// The header and the payload of each frame.
    pub fn frames(&self) -> impl Iterator<Item = (Header, &[u8])> {
        let mut rest = &self.bytes()[..self.filled_bytes()];
        iter::from_fn(move || {
            let head = u16::from_le_bytes(*rest.first_chunk()?);
            let bytes = usize::from(head & !IS_RECORD);
            let frame = rest.split_off(..record::stride_bytes(bytes))?;
            let offset = if head & IS_RECORD == 0 { HEADER_OFFSET } else { PAYLOAD_OFFSET + bytes };
            Some((Header::decode(frame.array(offset)), &frame[PAYLOAD_OFFSET..][..bytes]))
        })
    }
}
