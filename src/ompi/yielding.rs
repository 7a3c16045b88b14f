//! How often an idle rank lets Open MPI yield its CPU, on a device that the kernel runs.
//!
//! There each packet wakes a kernel thread. If ranks yield after every poll, that thread gets a CPU
//! at once, handles one packet and sleeps. Yielding less often during a long message lets it handle
//! several, which halves the context switches. A shorter message would only wait longer.

use std::sync::Arc;

use super::handle::Purpose;
use crate::verbs::Speed;

pub const POLLS_PER_YIELD: usize = 1000;
const LONG_MESSAGE_BYTES: usize = 512 << 10;

/// Held while a long message is being received.
pub struct LongMessage(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

pub struct Yielding {
    is_software_device: bool,
    long_messages: Arc<()>,
}

impl Yielding {
    pub fn new(speed: Speed) -> Self {
        Self { is_software_device: speed.posts_by_system_call, long_messages: Arc::default() }
    }

    /// ob1 has a receive registered for just as long as it gets the data. A send is registered before
    /// it is matched, which can be for any time.
    pub fn note_registration(&self, purpose: Purpose, bytes: usize) -> Option<LongMessage> {
        (self.is_software_device && purpose == Purpose::Receive && bytes >= LONG_MESSAGE_BYTES)
            .then(|| LongMessage(Arc::clone(&self.long_messages)))
    }

    pub fn has_long_message(&self) -> bool {
        Arc::strong_count(&self.long_messages) > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_message_on_a_software_device_delays_yields_and_only_while_it_lasts() {
        for (posts_by_system_call, purpose, bytes, delays) in [
            (true, Purpose::Receive, 512 << 10, true),
            (true, Purpose::Send, 1 << 30, false),
            (true, Purpose::Receive, 256 << 10, false),
            (true, Purpose::Window, 1 << 30, false),
            (false, Purpose::Receive, 1 << 30, false),
        ] {
            let yielding = Yielding::new(Speed { megabits: 2500, posts_by_system_call });
            let held = yielding.note_registration(purpose, bytes);
            assert_eq!(yielding.has_long_message(), delays, "{purpose:?} {bytes}");
            drop(held);
            assert!(!yielding.has_long_message());
        }
    }
}
