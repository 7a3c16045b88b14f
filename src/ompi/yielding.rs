//! How often an idle rank lets Open MPI yield its CPU, on a device that the kernel runs.
//!
//! There each packet wakes a kernel thread. If ranks yield after every poll, that thread gets a CPU
//! at once, handles one packet and sleeps. Yielding less often lets it handle several: those of a long
//! message, or of two messages that cross. The shortest messages would only wait longer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::purpose::Purpose;
use crate::verbs::Speed;

const POLLS_PER_YIELD: usize = 400;
/// An eager send between these two lengths delays only the next yield.
const SHORT_MESSAGE_BYTES: usize = 2 << 10;
const LONG_MESSAGE_BYTES: usize = 8 << 10;
const SHORT_POLLS: usize = 100;
/// A long one delays a yield for each of these, since its round trip grows with its length.
const BYTES_PER_YIELD: usize = 1 << 10;
/// A send is registered before it is matched, which can be for any time.
const MAX_SEND_POLLS: usize = 1024 * POLLS_PER_YIELD;

fn long_polls(bytes: usize) -> Option<usize> {
    (bytes >= LONG_MESSAGE_BYTES).then_some(bytes / BYTES_PER_YIELD * POLLS_PER_YIELD)
}

/// In polls.
#[derive(Default)]
struct Delays {
    left: AtomicUsize,
    /// What the messages that are still registered were given.
    given: AtomicUsize,
}

/// Held while a long message is registered. When it ends, no more is left than the others were given.
pub struct LongMessage {
    given: usize,
    delays: Arc<Delays>,
}

impl Drop for LongMessage {
    fn drop(&mut self) {
        let to_others = self.delays.given.fetch_sub(self.given, Relaxed) - self.given;
        self.delays.left.fetch_min(to_others, Relaxed);
    }
}

pub struct Yielding {
    is_software_device: bool,
    delays: Arc<Delays>,
}

impl Yielding {
    pub fn new(speed: Speed) -> Self {
        Self { is_software_device: speed.posts_by_system_call, delays: Arc::default() }
    }

    /// Nothing tells when such a message has arrived, so delays do not add up over a run of them.
    #[inline(always)]
    pub fn note_eager_send(&self, bytes: usize) {
        if bytes >= SHORT_MESSAGE_BYTES && self.is_software_device {
            self.delays.left.fetch_max(long_polls(bytes).unwrap_or(SHORT_POLLS), Relaxed);
        }
    }

    pub fn note_registration(&self, purpose: Purpose, bytes: usize) -> Option<LongMessage> {
        let polls = long_polls(bytes).filter(|_| self.is_software_device)?;
        let given = match purpose {
            Purpose::Receive => polls,
            Purpose::Send => polls.min(MAX_SEND_POLLS),
            _ => return None,
        };
        self.delays.given.fetch_add(given, Relaxed);
        self.delays.left.fetch_add(given, Relaxed);
        Some(LongMessage { given, delays: Arc::clone(&self.delays) })
    }

    #[inline(always)]
    pub fn has_delays(&self) -> bool {
        self.delays.left.load(Relaxed) > 0
    }

    /// Spends a delay on calling `poll` until it has events, and returns their number.
    pub fn delay(&self, yields_when_idle: bool, mut poll: impl FnMut() -> usize) -> usize {
        let spend = |left: usize| Some(left.saturating_sub(POLLS_PER_YIELD));
        let (Ok(left) | Err(left)) = self.delays.left.fetch_update(Relaxed, Relaxed, spend);
        let polls = if yields_when_idle { left.min(POLLS_PER_YIELD) } else { 0 };
        (0..polls).map(|_| poll()).find(|&events| events > 0).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_device(posts_by_system_call: bool) -> Yielding {
        Yielding::new(Speed { megabits: 2500, posts_by_system_call })
    }

    /// The polls that an idle rank adds before it has no delay left.
    fn idle_polls(yielding: &Yielding, yields_when_idle: bool) -> usize {
        let mut polls = 0;
        for _ in 0..10_000 {
            yielding.delay(yields_when_idle, || {
                polls += 1;
                0
            });
        }
        assert!(!yielding.has_delays());
        polls
    }

    #[test]
    fn only_a_long_rendezvous_on_a_software_device_delays_yields_and_a_send_only_so_often() {
        for (posts_by_system_call, purpose, bytes, delays) in [
            (true, Purpose::Receive, 2 << 20, 2048),
            (true, Purpose::Send, 64 << 10, 64),
            (true, Purpose::Send, 1 << 30, 1024),
            (true, Purpose::Receive, 4 << 10, 0),
            (true, Purpose::Window, 1 << 30, 0),
            (false, Purpose::Receive, 1 << 30, 0),
        ] {
            let yielding = on_device(posts_by_system_call);
            let _held = yielding.note_registration(purpose, bytes);
            assert_eq!(idle_polls(&yielding, true), delays * 400, "{purpose:?} {bytes}");
        }
    }

    #[test]
    fn a_finished_message_leaves_only_the_delays_of_others() {
        let yielding = on_device(true);
        let first = yielding.note_registration(Purpose::Receive, 1 << 20);
        let second = yielding.note_registration(Purpose::Send, 64 << 10);
        drop(first);
        assert_eq!(idle_polls(&yielding, true), 64 * 400);
        drop(second);
        assert!(!yielding.has_delays());
    }

    #[test]
    fn a_message_that_has_spent_its_delays_takes_none_from_others() {
        let yielding = on_device(true);
        let unmatched = yielding.note_registration(Purpose::Send, 1 << 20);
        assert_eq!(idle_polls(&yielding, true), 1024 * 400);
        let _receive = yielding.note_registration(Purpose::Receive, 64 << 10);
        drop(unmatched);
        assert_eq!(idle_polls(&yielding, true), 64 * 400);
    }

    #[test]
    fn a_short_message_delays_only_the_next_yield() {
        for (posts_by_system_call, bytes, polls) in
            [(true, 2047, 0), (true, 2048, 100), (true, 8191, 100), (false, 2048, 0)]
        {
            let yielding = on_device(posts_by_system_call);
            yielding.note_eager_send(bytes);
            let mut polled = 0;
            yielding.delay(true, || {
                polled += 1;
                0
            });
            assert_eq!((polled, yielding.has_delays()), (polls, false), "{bytes}");
        }
    }

    #[test]
    fn a_run_of_eager_sends_delays_as_much_as_its_longest() {
        let yielding = on_device(true);
        for bytes in [8 << 10, 16 << 10, 2 << 10] {
            yielding.note_eager_send(bytes);
        }
        assert_eq!(idle_polls(&yielding, true), 16 * 400);
    }

    #[test]
    fn a_delay_ends_at_the_first_event_and_a_rank_that_spins_has_none() {
        let yielding = on_device(true);
        yielding.note_eager_send(8 << 10);
        let mut events = [0, 0, 3, 5].into_iter();
        assert_eq!(yielding.delay(true, || events.next().unwrap()), 3);
        assert_eq!(idle_polls(&yielding, false), 0);
    }
}
