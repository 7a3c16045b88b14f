//! The checker of messages. It sees only what goes into one transport and comes out of another.

use rustc_hash::FxHashMap;

/// How far a message may be overtaken with several queues. ob1's sequence numbers wrap at 65,536.
const MAX_OVERTAKING: usize = 16_384;

/// A message of this length or more starts with its number.
const NUMBER_BYTES: usize = 4;

/// Bytes that depend on the key and on their place.
pub fn pattern(key: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length.next_multiple_of(8)];
    let mut word = key.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    for chunk in bytes.as_chunks_mut().0 {
        word = word.wrapping_add(0x0123_4567_89ab_cdef);
        *chunk = word.to_le_bytes();
    }
    bytes.truncate(length);
    bytes
}

fn contents((from, to): (usize, usize), number: usize, length: usize) -> Vec<u8> {
    let key = (from as u64) << 48 | (to as u64) << 32;
    if length < NUMBER_BYTES {
        return pattern(key, length);
    }
    let mut bytes = pattern(key | number as u64, length);
    bytes[..NUMBER_BYTES].copy_from_slice(&(number as u32).to_le_bytes());
    bytes
}

struct Entry {
    tag: u8,
    length: usize,
    has_arrived: bool,
}

/// The messages from one rank to another.
#[derive(Default)]
struct Stream {
    entries: Vec<Entry>,
    /// The first that has not arrived.
    oldest: usize,
    arrived: usize,
    /// The sender has been told that the receiver is gone, or one of them has left.
    may_lose: bool,
}

impl Stream {
    fn missing(&self) -> usize {
        if self.may_lose { 0 } else { self.entries.len() - self.arrived }
    }
}

#[derive(Default)]
pub struct Ledger {
    streams: FxHashMap<(usize, usize), Stream>,
    /// Messages that must still arrive.
    pub missing: usize,
    pub most_overtaking: usize,
}

impl Ledger {
    /// Enters a message, and gives its bytes.
    pub fn send(&mut self, pair: (usize, usize), tag: u8, length: usize) -> Vec<u8> {
        let stream = self.streams.entry(pair).or_default();
        stream.entries.push(Entry { tag, length, has_arrived: false });
        self.missing += usize::from(!stream.may_lose);
        contents(pair, stream.entries.len() - 1, length)
    }

    pub fn receive(&mut self, pair: (usize, usize), tag: u8, bytes: &[u8], is_ordered: bool) {
        let stream = self.streams.get_mut(&pair).expect("a message came that was never sent");
        let fits =
            |entry: &Entry| !entry.has_arrived && (entry.tag, entry.length) == (tag, bytes.len());
        let number = match bytes.first_chunk() {
            Some(&number) => u32::from_le_bytes(number) as usize,
            None => {
                let waiting = &stream.entries[stream.oldest..];
                stream.oldest + waiting.iter().position(fits).unwrap_or(waiting.len())
            }
        };
        let label = || format!("{pair:?}: message {number} of {} bytes, tag {tag},", bytes.len());
        assert!(stream.entries.get(number).is_some_and(fits), "{} was not expected", label());
        assert!(bytes == contents(pair, number, bytes.len()), "{} is corrupt", label());
        let overtaking = number - stream.oldest;
        let limit = if is_ordered { 0 } else { MAX_OVERTAKING };
        assert!(overtaking <= limit, "{} overtook message {}", label(), stream.oldest);
        self.most_overtaking = self.most_overtaking.max(overtaking);

        stream.entries[number].has_arrived = true;
        stream.arrived += 1;
        self.missing -= usize::from(!stream.may_lose);
        while stream.entries.get(stream.oldest).is_some_and(|entry| entry.has_arrived) {
            stream.oldest += 1;
        }
    }

    pub fn arrived(&self, pair: (usize, usize)) -> usize {
        self.streams.get(&pair).map_or(0, |stream| stream.arrived)
    }

    pub fn has_undelivered(&self, pair: (usize, usize)) -> bool {
        self.streams.get(&pair).is_some_and(|stream| stream.arrived < stream.entries.len())
    }

    /// From now on a pair's messages need not arrive. Those that do are still checked.
    pub fn excuse(&mut self, pair: (usize, usize)) {
        let stream = self.streams.entry(pair).or_default();
        self.missing -= stream.missing();
        stream.may_lose = true;
    }

    /// Starts afresh with a rank whose transport has.
    pub fn forget(&mut self, rank: usize) {
        let ended = self.streams.extract_if(|&(from, to), _| from == rank || to == rank);
        self.missing -= ended.map(|(_, stream)| stream.missing()).sum::<usize>();
    }

    /// The pairs that wait, each with the number of its oldest missing message.
    pub fn describe(&self) -> Vec<((usize, usize), usize)> {
        let waiting = self.streams.iter().filter(|(_, stream)| stream.missing() > 0);
        waiting.map(|(&pair, stream)| (pair, stream.oldest)).take(16).collect()
    }
}
