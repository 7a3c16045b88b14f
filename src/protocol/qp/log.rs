//! The replay log: what a queue pair has sent, until the peer's CPU has counted it.
//!
//! A completion is no proof of that. An acknowledgement can precede placement, on iWARP a completion
//! is only local, and a device that fails takes unread completions with it.
//!
//! Frames stay where they were put together: inline ones in a [`Chunk`], and others in their send
//! buffers. Only a buffer that somebody else needs is copied.

use super::*;

/// The count is read after this many frames, so that the read ends a batch of the default length.
const FRAMES_PER_READ: u16 = 62;
/// It is read sooner once the frames hold this much, so that few buffers are in use.
const BYTES_PER_READ: usize = 256 << 10;
/// The most send buffers that wait only for the count.
const MAX_KEPT_BYTES: usize = 512 << 10;
/// With a budget on top, this is under half the range of sequence numbers.
const MAX_UNCOUNTED_FRAMES: u16 = 32_000;
const MIN_CHUNK_BYTES: usize = 1 << 10;
const MAX_CHUNK_BYTES: usize = 32 << 10;
const MAX_SPARE_CHUNKS: usize = 4;
/// A count that stands still is read after 1, 2, 4 and more ticks, up to this many.
const MAX_PAUSE_TICKS: u32 = 512;

/// A frame's tag and payload.
pub type Replay = (u8, Vec<u8>);

/// The frames that the peer is not known to have, and the sequence number of the first.
pub struct Uncounted {
    pub first: u16,
    pub frames: Vec<Replay>,
}

enum Payload<B> {
    Kept(SendBuffer<B>, usize),
    Copied(Vec<u8>),
}

#[derive_where(Default)]
pub(super) struct Log<B> {
    /// The one that is being filled. A budget takes it along.
    chunk: Chunk,
    /// Each with the sequence number that follows its last frame.
    full: VecDeque<(u16, Chunk)>,
    spare: Vec<Chunk>,
    chunk_bytes: usize,
    /// The frames that did not go inline, from their completion on.
    long: VecDeque<(Header, Payload<B>)>,
    kept_bytes: usize,
    /// How many of the buffers in flight others are waiting for.
    wanted_buffers: usize,
    /// All but the chunk that is being filled. The rail has the sum.
    bytes: usize,

    counted: u16,
    /// The sequence number at the last read, and what the frames since then hold.
    read_at: u16,
    unread_bytes: usize,
    unread_buffers: usize,
    idle_ticks: u32,
    is_worth_reading: bool,
}

fn copy_of(buffer: &SendBuffer<impl Buffer>, bytes: usize) -> Vec<u8> {
    let mut payload = vec![0; bytes];
    buffer.memory.read(PAYLOAD_OFFSET, &mut payload);
    payload
}

/// `next` is always the sequence number of the next frame.
impl<B: Buffer> Log<B> {
    pub fn new(next: u16) -> Self {
        Self { counted: next, read_at: next, ..Self::default() }
    }

    pub fn uncounted(&self, next: u16) -> u16 {
        next.wrapping_sub(self.counted)
    }

    fn is_counted(&self, sequence: u16) -> bool {
        self.uncounted(sequence).cast_signed() < 0
    }

    /// Like a queue pair with a resource, it may take more only while it has less than is free.
    pub fn is_full(&self, next: u16, free_bytes: usize) -> bool {
        self.bytes >= free_bytes.max(1) || self.uncounted(next) >= MAX_UNCOUNTED_FRAMES
    }

    /// The chunk, with room for `bytes`.
    #[inline(always)]
    pub fn reserve<F: Fabric>(
        &mut self,
        rail: &mut Rail<F>,
        next: u16,
        bytes: usize,
    ) -> &mut Chunk {
        if self.chunk.filled_bytes() + bytes > self.chunk.capacity() {
            self.replace_chunk(rail, next, bytes);
        }
        &mut self.chunk
    }

    pub fn chunk(&self) -> &Chunk {
        &self.chunk
    }

    /// Takes back the chunk that a budget has had, if it had one.
    pub fn return_chunk(&mut self, chunk: Chunk) {
        if chunk.capacity() > 0 {
            self.chunk = chunk;
        }
    }

    #[inline(never)]
    fn replace_chunk<F: Fabric>(&mut self, rail: &mut Rail<F>, next: u16, bytes: usize) {
        let doubled = (2 * self.chunk.capacity()).clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
        self.chunk_bytes = self.chunk_bytes.max(doubled).max(bytes);
        self.close_chunk(rail, next);
        self.spare.retain(|chunk| chunk.capacity() >= self.chunk_bytes);
        self.chunk = self.spare.pop().unwrap_or_else(|| Chunk::new(self.chunk_bytes));
    }

    fn close_chunk<F: Fabric>(&mut self, rail: &mut Rail<F>, next: u16) {
        if self.uncounted(next) == 0 {
            // A read can bring a count of frames that were posted after it.
            self.chunk = mem::take(&mut self.chunk).emptied();
        } else if self.chunk.filled_bytes() > 0 {
            self.resize(rail, self.bytes + self.chunk.capacity());
            self.full.push_back((next, mem::take(&mut self.chunk)));
        }
    }

    fn resize<F: Fabric>(&mut self, rail: &mut Rail<F>, bytes: usize) {
        rail.resize_log(mem::replace(&mut self.bytes, bytes), bytes);
    }

    pub fn note_buffer(&mut self, buffer: &SendBuffer<B>) {
        self.unread_bytes += buffer.bytes();
        self.unread_buffers += 1;
    }

    /// Takes a buffer whose request has completed.
    pub fn keep<F: Fabric<Buffer = B>>(
        &mut self,
        rail: &mut Rail<F>,
        (buffer, frame): (SendBuffer<B>, Option<(Header, usize)>),
    ) {
        let is_wanted = self.wanted_buffers > 0;
        self.wanted_buffers -= usize::from(is_wanted);
        let uncounted = frame.filter(|(header, _)| !self.is_counted(header.sequence));
        let Some((header, bytes)) = uncounted else { return rail.give_buffer(buffer) };
        self.resize(rail, self.bytes + bytes);
        if is_wanted || self.kept_bytes >= MAX_KEPT_BYTES {
            self.long.push_back((header, Payload::Copied(copy_of(&buffer, bytes))));
            return rail.give_buffer(buffer);
        }
        self.kept_bytes += buffer.bytes();
        self.long.push_back((header, Payload::Kept(buffer, bytes)));
    }

    /// Gives back the send buffers: those that it has now, and those in flight as they complete.
    pub fn give_buffers<F: Fabric<Buffer = B>>(&mut self, rail: &mut Rail<F>, in_flight: usize) {
        self.wanted_buffers = in_flight;
        let mut payloads = self.long.iter_mut().rev().map(|(_, payload)| payload);
        while self.kept_bytes > 0
            && let Some(payload) = payloads.next()
        {
            let Payload::Kept(buffer, bytes) = payload else { continue };
            let copy = Payload::Copied(copy_of(buffer, *bytes));
            let Payload::Kept(buffer, _) = mem::replace(payload, copy) else { unreachable!() };
            self.kept_bytes -= buffer.bytes();
            rail.give_buffer(buffer);
        }
    }

    /// Drops what the peer has counted. An older count changes nothing.
    pub fn collect<F: Fabric<Buffer = B>>(
        &mut self,
        rail: &mut Rail<F>,
        next: u16,
        count: u16,
    ) -> Result<(), WireError> {
        if self.is_counted(count) || count == self.counted {
            return Ok(());
        }
        if self.uncounted(count) > self.uncounted(next) {
            return Err(WireError::Bad("count"));
        }
        (self.counted, self.idle_ticks, self.is_worth_reading) = (count, 0, true);
        let mut bytes = self.bytes;
        let is_counted = |sequence: u16| sequence.wrapping_sub(count).cast_signed() < 0;
        while let Some((_, chunk)) = self.full.pop_front_if(|it| is_counted(it.0.wrapping_sub(1))) {
            bytes -= chunk.capacity();
            self.spare.extend((self.spare.len() < MAX_SPARE_CHUNKS).then(|| chunk.emptied()));
        }
        while let Some((_, payload)) = self.long.pop_front_if(|it| is_counted(it.0.sequence)) {
            match payload {
                Payload::Copied(copy) => bytes -= copy.len(),
                Payload::Kept(buffer, payload_bytes) => {
                    bytes -= payload_bytes;
                    self.kept_bytes -= buffer.bytes();
                    rail.give_buffer(buffer);
                }
            }
        }
        self.resize(rail, bytes);
        Ok(())
    }

    /// The queue pair has gone quiet.
    pub fn free_spare_chunks(&mut self) {
        (self.spare, self.chunk_bytes) = Default::default();
    }

    /// Empties the log of a queue pair that has stopped, with the buffers that were still `in_flight`.
    pub fn take_frames<F: Fabric<Buffer = B>>(
        &mut self,
        rail: &mut Rail<F>,
        in_flight: &VecDeque<Sent<B>>,
    ) -> Uncounted {
        self.give_buffers(rail, 0);
        self.resize(rail, 0);
        let Self { chunk, full, long, counted: first, .. } =
            mem::replace(self, Self::new(self.counted));
        let chunks = full.iter().map(|(_, chunk)| chunk).chain([&chunk]);
        let inline = chunks.flat_map(Chunk::frames).map(|(header, it)| (header, it.to_vec()));
        let completed = long.into_iter().map(|(header, payload)| match payload {
            Payload::Copied(copy) => (header, copy),
            Payload::Kept(..) => unreachable!("they have just been given back"),
        });
        let copy =
            |it: &Sent<B>| it.frame().map(|(header, bytes)| (header, copy_of(it.buffer(), bytes)));
        let all = inline.chain(completed).chain(in_flight.iter().filter_map(copy));
        let mut frames: Vec<_> = all.filter(|it| !self.is_counted(it.0.sequence)).collect();
        frames.sort_unstable_by_key(|(header, _)| self.uncounted(header.sequence));
        Uncounted { first, frames: frames.into_iter().map(|(it, bytes)| (it.tag, bytes)).collect() }
    }
}

/// When to read the count.
impl<B: Buffer> Log<B> {
    /// How many more frames may go before that is due.
    pub fn frames_until_read(&self, next: u16) -> u16 {
        let frames = FRAMES_PER_READ.saturating_sub(next.wrapping_sub(self.read_at));
        if self.unread_bytes < BYTES_PER_READ { frames } else { 0 }
    }

    /// How many more bytes of send buffers may go before it is due.
    pub fn bytes_until_read(&self) -> usize {
        BYTES_PER_READ.saturating_sub(self.unread_bytes + 1)
    }

    /// Whether a quarter of the frames since the last read were in send buffers.
    pub fn has_many_buffers(&self, next: u16) -> bool {
        4 * self.unread_buffers >= next.wrapping_sub(self.read_at).into()
    }

    /// Whether a sender that waits for the count may learn something by reading it now.
    pub fn is_worth_reading(&self, next: u16) -> bool {
        self.is_worth_reading || self.read_at != next
    }

    /// The chunk ends here, so that the count can free it whole.
    pub fn note_read<F: Fabric>(&mut self, rail: &mut Rail<F>, next: u16) {
        (self.read_at, self.is_worth_reading) = (next, false);
        (self.unread_bytes, self.unread_buffers) = (0, 0);
        self.close_chunk(rail, next);
    }

    pub fn note_tick(&mut self) {
        self.idle_ticks += 1;
        self.is_worth_reading |=
            self.idle_ticks.is_power_of_two() || self.idle_ticks.is_multiple_of(MAX_PAUSE_TICKS);
    }
}
