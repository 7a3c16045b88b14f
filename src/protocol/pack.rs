//! Several messages of one tag in one frame.
//!
//! A pack starts with its kind and the tag. Each message then starts on a multiple of 8, with its
//! length in the two bytes before it, so that ob1's 22 bytes for one `double` take 24.

use std::ops::Range;

use super::fabric::Buffer;
use super::fault::WireError;
use super::frame::{OWN_TAG, kind};

const LENGTH_BYTES: usize = 2;

/// The longest message worth a second copy to share a request: 2 KiB and ob1's header.
pub const MAX_PACKED_BYTES: usize = 2048 + 96;

/// Where the first message starts.
pub const HEAD_BYTES: usize = 8;

/// From the start of a message to the start of the next.
#[inline]
pub fn stride_bytes(message_bytes: usize) -> usize {
    (message_bytes + LENGTH_BYTES + 7) & !7
}

/// How many of the leading messages fit in `limit_bytes`, and the length of their pack.
#[inline]
pub fn measure(lengths: impl Iterator<Item = usize>, limit_bytes: usize) -> (usize, usize) {
    let (mut count, mut start, mut end) = (0, HEAD_BYTES, 0);
    for length in lengths {
        if start + length > limit_bytes {
            break;
        }
        count += 1;
        end = start + length;
        start += stride_bytes(length);
    }
    (count, end)
}

/// Fills `pack`, whose length is what [`measure`] gave for these messages. Returns their
/// total length.
#[inline]
pub fn write<'a>(pack: &mut [u8], tag: u8, messages: impl Iterator<Item = &'a [u8]>) -> usize {
    pack[..2].copy_from_slice(&[kind::PACK, tag]);
    let (mut start, mut total) = (HEAD_BYTES, 0);
    for message in messages {
        let (length, place) =
            pack[start - LENGTH_BYTES..start + message.len()].split_at_mut(LENGTH_BYTES);
        length.copy_from_slice(&(message.len() as u16).to_le_bytes());
        place.copy_from_slice(message);
        start += stride_bytes(message.len());
        total += message.len();
    }
    total
}

/// Calls `deliver` with the tag and the place of each message of the pack at `pack` in `buffer`.
#[inline]
pub fn read(
    buffer: &impl Buffer,
    pack: Range<usize>,
    mut deliver: impl FnMut(u8, Range<usize>),
) -> Result<(), WireError> {
    const BAD: WireError = WireError::Bad("pack of messages");
    if pack.len() < HEAD_BYTES {
        return Err(BAD);
    }
    let mut head = [0; 2];
    buffer.read(pack.start, &mut head);
    let [kind, tag] = head;
    if kind != kind::PACK || tag == OWN_TAG {
        return Err(BAD);
    }
    let mut start = pack.start + HEAD_BYTES;
    while start <= pack.end {
        let mut length = [0; LENGTH_BYTES];
        buffer.read(start - LENGTH_BYTES, &mut length);
        let end = start + usize::from(u16::from_le_bytes(length));
        if end > pack.end {
            break;
        }
        deliver(tag, start..end);
        if end == pack.end {
            return Ok(());
        }
        start += stride_bytes(end - start);
    }
    Err(BAD)
}
