//! Whether a burst's messages should be held, to share a frame.
//!
//! A held message leaves at the next progress call, and only the program knows when that is. So
//! holding is judged by how it turned out. Whenever it has not paid it pauses, for twice as many
//! messages as the last time, and only a long run of good frames shortens the pause again.

use crate::protocol::config::Config;
use crate::protocol::ids::EndpointId;
use crate::protocol::wire::coalesced::Coalesced;

const MIN_PAUSE_MESSAGES: u64 = 64;
const MAX_PAUSE_MESSAGES: u64 = 16384;

/// This many good frames in a row halve the pause.
const GOOD_RUN_FRAMES: u32 = 64;

/// A frame may be held for this long, beyond twice what posting each message would have taken.
const GRACE_NS: u64 = 4000;

/// A tick that finds a frame younger than this says nothing about the program.
const INTERRUPTION_NS: u64 = 1_000_000;

/// Starting the helper thread's timer costs the sender about this much.
const WAKE_NS: u64 = 6000;

/// The most frames that are held at once, or kept for reuse.
const MAX_FRAMES: usize = 64;

pub struct Coalescer {
    is_enabled: bool,
    pub is_in_tick: bool,
    max_frame_bytes: usize,
    spare: Vec<Coalesced>,
    /// Endpoints that may be holding a frame.
    holders: Vec<EndpointId>,
    /// The pause ends when the process has sent this many messages.
    resumes_at_messages: u64,
    next_pause_messages: u64,
    good_frames: u32,
    post_ns: u64,
    /// The messages held since the timer was started.
    held_messages: usize,
}

impl Coalescer {
    pub fn new(config: &Config) -> Self {
        Self {
            is_enabled: config.coalescing,
            is_in_tick: false,
            max_frame_bytes: config.max_message_bytes(),
            spare: Vec::new(),
            holders: Vec::new(),
            resumes_at_messages: 0,
            next_pause_messages: MIN_PAUSE_MESSAGES,
            good_frames: 0,
            post_ns: u32::MAX.into(),
            held_messages: 0,
        }
    }

    pub fn may_hold(&self, messages_sent: u64) -> bool {
        self.is_enabled
            && messages_sent >= self.resumes_at_messages
            && self.holders.len() < MAX_FRAMES
    }

    pub fn take_frame(&mut self, tag: u8, max_messages: usize) -> Coalesced {
        let mut frame = self.spare.pop().unwrap_or_else(|| Coalesced::new(self.max_frame_bytes));
        frame.start(tag, max_messages);
        frame
    }

    pub fn give_frame(&mut self, frame: Coalesced) {
        if self.spare.len() < MAX_FRAMES {
            self.spare.push(frame);
        }
    }

    pub fn add_holder(&mut self, id: EndpointId) {
        if self.holders.last() != Some(&id) {
            self.holders.push(id);
        }
    }

    pub fn has_holders(&self) -> bool {
        !self.holders.is_empty()
    }

    pub fn next_holder(&mut self) -> Option<EndpointId> {
        self.holders.pop()
    }

    /// Judges a frame of `messages` that was held for `held_ns`, and posted in `post_ns`.
    pub fn judge(&mut self, frame: Verdict, messages_sent: u64) {
        let Verdict { messages, is_alone, held_ns, post_ns } = frame;
        // An interrupt makes one reading long, so the estimate falls at once and rises slowly.
        self.post_ns = post_ns.map_or(self.post_ns, |it| it.min((self.post_ns * 7 + it) / 8));
        self.held_messages += messages;
        // The helper thread may share the sender's core, and have interrupted a burst.
        if self.is_in_tick && held_ns < INTERRUPTION_NS {
            return;
        }
        if is_alone || held_ns > GRACE_NS + 2 * self.post_ns * messages as u64 {
            return self.pause(messages_sent);
        }
        self.good_frames += 1;
        if self.good_frames.is_multiple_of(GOOD_RUN_FRAMES) {
            self.next_pause_messages = (self.next_pause_messages / 2).max(MIN_PAUSE_MESSAGES);
        }
    }

    /// Judges the wake that started the timer, which has now stopped.
    pub fn judge_wake(&mut self, messages_sent: u64) {
        if (1..WAKE_NS).contains(&(std::mem::take(&mut self.held_messages) as u64 * self.post_ns)) {
            self.pause(messages_sent);
        }
    }

    fn pause(&mut self, messages_sent: u64) {
        if messages_sent >= self.resumes_at_messages {
            self.resumes_at_messages = messages_sent + self.next_pause_messages;
            self.next_pause_messages = (self.next_pause_messages * 2).min(MAX_PAUSE_MESSAGES);
        }
        self.good_frames = 0;
    }
}

/// How holding one frame has turned out.
pub struct Verdict {
    pub messages: usize,
    /// Whether its burst had no other message to hold.
    pub is_alone: bool,
    pub held_ns: u64,
    /// Unless it had to wait.
    pub post_ns: Option<u64>,
}
