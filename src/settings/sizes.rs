//! Makes the message limits and the receive queues agree with each other and with ob1.

use super::ModuleSettings;
use crate::protocol::config::{DEFAULT_MESSAGE_BYTES, OB1_HEADER_BYTES, QueueSpec};

/// ob1 refuses an eager limit below its largest header: 56 bytes in 4.1, and more in 5.0.
pub const MIN_EAGER_LIMIT: usize = 96;
/// From here up, the link moves a message about as fast as a core copies it.
pub const FAST_LINK_MEGABITS: u32 = 100_000;
/// Past this, two copies cost more there than a rendezvous.
pub const FAST_LINK_EAGER_LIMIT: usize = (12 << 10) + OB1_HEADER_BYTES;
/// It goes in two pieces. Where a post is a system call, they cost less than a rendezvous.
pub const SYSTEM_CALL_EAGER_LIMIT: usize = (32 << 10) + OB1_HEADER_BYTES;
/// Holds any of ob1's control messages, with a registration handle behind it.
pub const MIN_SEND_SIZE: usize = 128;

/// The sizes that depend on each other. Each is `None` unless the user set it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub eager_limit: Option<usize>,
    pub rndv_eager_limit: Option<usize>,
    pub max_send_size: Option<usize>,
    pub queues: Option<Vec<QueueSpec>>,
}

/// The limit that the largest receive queue is too small for.
pub struct Misfit {
    pub limit: &'static str,
    pub largest_queue_bytes: usize,
}

impl Sizes {
    /// Fills in `module`'s limits and returns the queues. A default gives way to what was set.
    pub fn fit(self, module: &mut ModuleSettings) -> Result<Vec<QueueSpec>, Misfit> {
        let largest = self.queues.iter().flatten().map(|queue| queue.message_bytes).max();
        let room = largest.unwrap_or(usize::MAX);
        let limits = [("eager_limit", self.eager_limit), ("max_send_size", self.max_send_size)];
        if let Some((limit, _)) = limits.into_iter().find(|(_, bytes)| *bytes > Some(room)) {
            return Err(Misfit { limit, largest_queue_bytes: room });
        }
        let default = DEFAULT_MESSAGE_BYTES.min(room);
        let send_size = self.max_send_size.unwrap_or(default).max(MIN_SEND_SIZE);
        let eager_limit = self.eager_limit.unwrap_or(default.min(send_size)).max(MIN_EAGER_LIMIT);
        module.eager_limit = eager_limit;
        let most = if self.eager_limit.is_some() { eager_limit } else { FAST_LINK_EAGER_LIMIT };
        module.fast_link_eager_limit = eager_limit.min(most);
        let is_default = (self.eager_limit, self.max_send_size, largest) == (None, None, None);
        module.system_call_eager_limit =
            if is_default { SYSTEM_CALL_EAGER_LIMIT } else { eager_limit };
        module.rndv_eager_limit = self.rndv_eager_limit.unwrap_or(eager_limit).min(eager_limit);
        module.max_send_size = send_size.max(eager_limit);
        Ok(self.queues.unwrap_or_else(|| vec![QueueSpec::default_for(module.max_send_size)]))
    }
}
