//! A message that is longer than a receive buffer, as several frames.
//!
//! Each piece says where it belongs, because threads and queues can deliver them in any order.

use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U16, little_endian::U32};

use super::{OWN_TAG, Parts, WireError, bytes_in, kind};

pub const MAX_MESSAGE_BYTES: usize = u16::MAX as usize;
pub const HEAD_BYTES: usize = size_of::<Head>();
/// Room for any of ob1's headers. A first part of up to this much shares a piece with the second.
pub const OB1_HEADER_BYTES: usize = 112;
pub const BAD: WireError = WireError::Bad("piece of a message");

/// It starts as a coalesced frame's does.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    kind: u8,
    pub tag: u8,
    /// 1 in the last piece, and otherwise 0.
    messages: U16,
    pub offset: U16,
    pub message_bytes: U16,
    /// The same in all pieces of a message.
    pub number: U32,
}

/// A piece's head, and its share of the message.
pub fn parse(payload: &[u8]) -> Result<(Head, &[u8]), WireError> {
    let (head, bytes) = Head::read_from_prefix(payload).map_err(|_| BAD)?;
    let fits = usize::from(head.offset) + bytes.len() <= head.message_bytes.into();
    if fits && head.tag != OWN_TAG { Ok((head, bytes)) } else { Err(BAD) }
}

/// The payload of a frame with [`OWN_TAG`].
pub struct Piece<'a> {
    /// The head, and what has joined it.
    front: [u8; HEAD_BYTES + OB1_HEADER_BYTES],
    front_bytes: usize,
    back: &'a [u8],
    pub is_last: bool,
}

impl Piece<'_> {
    pub fn parts(&self) -> Parts<'_> {
        [&self.front[..self.front_bytes], self.back]
    }
}

/// Cuts a message of up to [`MAX_MESSAGE_BYTES`] into payloads of up to `frame_bytes`.
pub fn cut(
    (tag, number): (u8, u32),
    [mut first, mut second]: Parts<'_>,
    frame_bytes: usize,
) -> impl Iterator<Item = Piece<'_>> {
    let total = u16::try_from(bytes_in([first, second])).expect("the message is short enough");
    let room_bytes = frame_bytes - HEAD_BYTES;
    std::iter::from_fn(move || {
        let offset = total - bytes_in([first, second]) as u16;
        let mut joined: &[u8] = &[];
        if first.len() <= OB1_HEADER_BYTES.min(room_bytes) {
            (joined, first, second) = (first, second, &[]);
        }
        let back;
        (back, first) = first.split_at(first.len().min(room_bytes - joined.len()));
        let is_last = bytes_in([first, second]) == 0;
        let head = Head {
            kind: kind::PIECE,
            tag,
            messages: u16::from(is_last).into(),
            offset: offset.into(),
            message_bytes: total.into(),
            number: number.into(),
        };
        let (mut front, front_bytes) = ([0; _], HEAD_BYTES + joined.len());
        front[..HEAD_BYTES].copy_from_slice(head.as_bytes());
        front[HEAD_BYTES..front_bytes].copy_from_slice(joined);
        (offset < total).then_some(Piece { front, front_bytes, back, is_last })
    })
}
