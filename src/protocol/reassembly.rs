//! Messages whose pieces have not all been delivered.

use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::wire::{WireError, piece};

/// More than this many buffers at a time come from the allocator.
const MAX_SPARE_BUFFERS: usize = 16;

pub struct Reassembled {
    pub tag: u8,
    /// Words, since Open MPI reads its headers as aligned structures.
    buffer: Vec<u64>,
    message_bytes: usize,
    missing_bytes: usize,
}

impl Reassembled {
    pub fn payload(&self) -> &[u8] {
        &self.buffer.as_bytes()[..self.message_bytes]
    }
}

#[derive(Default)]
pub struct Reassembly {
    /// By sender and number.
    partial: FxHashMap<(usize, u32), Reassembled>,
    spare: Vec<Vec<u64>>,
}

impl Reassembly {
    /// Copies a piece, and returns its message if that is now whole.
    pub fn add(&mut self, sender: usize, piece: &[u8]) -> Result<Option<Reassembled>, WireError> {
        let (head, bytes) = piece::parse(piece)?;
        let (key, message_bytes) = ((sender, head.number.get()), usize::from(head.message_bytes));
        let mut message = self.partial.remove(&key).unwrap_or_else(|| {
            let mut buffer = self.spare.pop().unwrap_or_default();
            buffer.resize(buffer.len().max(message_bytes.div_ceil(8)), 0);
            Reassembled { tag: head.tag, buffer, message_bytes, missing_bytes: message_bytes }
        });
        if (message.tag, message.message_bytes) != (head.tag, message_bytes) {
            return Err(piece::BAD);
        }
        message.missing_bytes = message.missing_bytes.checked_sub(bytes.len()).ok_or(piece::BAD)?;
        message.buffer.as_mut_bytes()[head.offset.into()..][..bytes.len()].copy_from_slice(bytes);
        if message.missing_bytes == 0 {
            return Ok(Some(message));
        }
        self.partial.insert(key, message);
        Ok(None)
    }

    pub fn give_buffer(&mut self, message: Reassembled) {
        if self.spare.len() < MAX_SPARE_BUFFERS {
            self.spare.push(message.buffer);
        }
    }
}
