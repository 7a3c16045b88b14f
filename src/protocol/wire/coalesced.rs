//! Several messages of one tag in one frame.
//!
//! The frame starts with its kind, the tag and the number of messages. Each message then starts on
//! a multiple of 8, with its length in the two bytes before it, so that ob1's 22 bytes for one
//! `double` take 24.

use super::{Bytes, OWN_TAG, Parts, WireError, bytes_in, frame::PAYLOAD_OFFSET, kind};

/// The longest message worth a second copy to share a request: 2 KiB and ob1's header.
pub const MAX_MESSAGE_BYTES: usize = 2048 + 96;
pub const MAX_MESSAGES: usize = 512;
const MAX_FRAME_BYTES: usize = 16 << 10;
const LENGTH_BYTES: usize = 2;
const MAX_ENTRY_BYTES: usize = LENGTH_BYTES + MAX_MESSAGE_BYTES;
const COUNT_OFFSET: usize = 2;
/// What precedes the first length.
const HEAD_BYTES: usize = 6;
const BAD: WireError = WireError::Bad("coalesced frame");

pub fn can_coalesce(message: Parts<'_>) -> bool {
    bytes_in(message) <= MAX_MESSAGE_BYTES
}

/// From one message's length to the next one's.
pub fn stride_bytes(message_bytes: usize) -> usize {
    (message_bytes + LENGTH_BYTES + 7) & !7
}

/// A frame that is being filled: in its own memory, or by the methods that take a `buffer`, in that.
pub struct Coalesced {
    /// With slack, so that a write needs no check of its index.
    frame: Box<[u8; MAX_FRAME_BYTES + MAX_ENTRY_BYTES]>,
    max_bytes: usize,
    filled_bytes: usize,
    message_bytes: usize,
    messages: usize,
    max_messages: usize,
    tag: u8,
}

impl Coalesced {
    /// `max_frame_bytes` is what the largest receive buffer holds.
    pub fn new(max_frame_bytes: usize) -> Self {
        let (frame, max_bytes) = (Box::new([0; _]), max_frame_bytes.min(MAX_FRAME_BYTES - 1));
        let (filled_bytes, message_bytes, messages, max_messages, tag) = Default::default();
        Self { frame, max_bytes, filled_bytes, message_bytes, messages, max_messages, tag }
    }

    /// Empties the frame.
    pub fn start(self, tag: u8) -> Self {
        let (filled_bytes, max_messages) = (HEAD_BYTES, MAX_MESSAGES);
        Self { filled_bytes, message_bytes: 0, messages: 0, max_messages, tag, ..self }
    }

    pub fn limit(&mut self, max_messages: usize) {
        self.max_messages = max_messages.min(MAX_MESSAGES);
    }

    /// Whether a message could be its first.
    pub fn can_start_with(&self, parts: Parts<'_>) -> bool {
        can_coalesce(parts) && HEAD_BYTES + stride_bytes(bytes_in(parts)) <= self.max_bytes
    }

    /// Counts a message if it can join, and has its entry written at an offset.
    #[inline(always)]
    fn add(&mut self, tag: u8, parts: Parts<'_>, write: impl FnOnce(&mut Self, usize)) -> bool {
        let bytes = bytes_in(parts);
        let (start, end) = (self.filled_bytes, self.filled_bytes + stride_bytes(bytes));
        let is_full = self.messages == self.max_messages || end > self.max_bytes;
        if tag != self.tag || is_full || !can_coalesce(parts) {
            return false;
        }
        (self.filled_bytes, self.message_bytes, self.messages) =
            (end, self.message_bytes + bytes, self.messages + 1);
        write(self, start);
        true
    }

    /// Says whether the message could join.
    #[inline(always)]
    pub fn push(&mut self, tag: u8, parts: Parts<'_>) -> bool {
        self.add(tag, parts, |it, start| {
            write_entry(&mut it.frame[start % MAX_FRAME_BYTES..][..MAX_ENTRY_BYTES], 0, parts);
        })
    }

    #[inline(always)]
    pub fn push_in(&mut self, buffer: &mut impl Bytes, tag: u8, parts: Parts<'_>) -> bool {
        self.add(tag, parts, |_, start| write_entry(buffer, PAYLOAD_OFFSET + start, parts))
    }

    pub fn copy_from(&mut self, buffer: &impl Bytes) {
        buffer.read(PAYLOAD_OFFSET, &mut self.frame[..self.filled_bytes]);
    }

    pub fn filled_bytes(&self) -> usize {
        self.filled_bytes
    }

    pub fn messages(&self) -> usize {
        self.messages
    }

    /// Their length together.
    pub fn message_bytes(&self) -> usize {
        self.message_bytes
    }

    /// The frame's tag and payload. A message that has no company goes as itself.
    pub fn finish(&mut self) -> (u8, &[u8]) {
        if self.messages == 1 {
            return (self.tag, &self.frame[HEAD_BYTES + LENGTH_BYTES..][..self.message_bytes]);
        }
        let head = self.head();
        self.frame.write(0, &head);
        (OWN_TAG, &self.frame[..self.filled_bytes])
    }

    /// The frame then has `OWN_TAG`, even with one message.
    pub fn finish_in(&self, buffer: &mut impl Bytes) {
        buffer.write(PAYLOAD_OFFSET, &self.head());
    }

    fn head(&self) -> [u8; COUNT_OFFSET + 2] {
        let [low, high] = (self.messages as u16).to_le_bytes();
        [kind::COALESCED, self.tag, low, high]
    }
}

#[inline(always)]
fn write_entry(memory: &mut (impl Bytes + ?Sized), start: usize, parts: Parts<'_>) {
    memory.write(start, &(bytes_in(parts) as u16).to_le_bytes());
    memory.write_parts(start + LENGTH_BYTES, parts);
}

/// The number of messages that the frame at `offset` says that it has.
pub fn count(memory: &(impl Bytes + ?Sized), tag: u8, offset: usize) -> u16 {
    if tag == OWN_TAG { u16::from_le_bytes(memory.array(offset + COUNT_OFFSET)) } else { 1 }
}

/// Gives each message of a frame, coalesced or not, to the `receiver` of their tag.
#[inline(always)]
pub fn for_each_message<R: FnMut(&[u8])>(
    tag: u8,
    payload: &[u8],
    receiver: impl FnOnce(u8) -> Option<R>,
) -> Result<(), WireError> {
    const UNKNOWN: WireError = WireError::Bad("tag");
    if tag != OWN_TAG {
        receiver(tag).ok_or(UNKNOWN)?(payload);
        return Ok(());
    }
    let Some((&[kind::COALESCED, tag, ..], mut rest)) = payload.split_first_chunk::<HEAD_BYTES>()
    else {
        return Err(BAD);
    };
    let mut receive = (tag != OWN_TAG).then_some(tag).and_then(receiver).ok_or(UNKNOWN)?;
    while let Some(&length) = rest.first_chunk() {
        let bytes = usize::from(u16::from_le_bytes(length));
        let (entry, later) = rest.split_at_checked(stride_bytes(bytes)).ok_or(BAD)?;
        receive(&entry[LENGTH_BYTES..][..bytes]);
        rest = later;
    }
    if rest.is_empty() { Ok(()) } else { Err(BAD) }
}
