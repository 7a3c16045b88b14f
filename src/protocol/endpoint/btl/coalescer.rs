//! Whether a burst's messages should be held, to share a frame.
//!
//! A held message leaves at the next progress call, and only the program knows when that is. So
//! holding is judged by how it turned out. Whenever it has not paid it pauses, for twice as many
//! messages as the last time, and only a long run of good frames shortens the pause again.

use super::*;

/// The first pause, and how often it can double.
const MIN_PAUSE_MESSAGES: u64 = 64;
const MAX_DOUBLINGS: u32 = 8;
/// This many good frames in a row halve the pause.
const GOOD_RUN_FRAMES: u32 = 64;
/// A frame may be held for this long, beyond what making and posting each message would have taken.
const GRACE_NS: u64 = 4000;
const MAKING_NS: u64 = 150;
/// A tick that finds a frame younger than this says nothing about the program.
const INTERRUPTION_NS: u64 = 1_000_000;
/// Starting the helper thread's timer costs the sender about this much.
const WAKE_NS: u64 = 6000;
/// A delay as long as one post uses up this many of the posts that earlier frames have saved.
const DELAY_POSTS: usize = 8;
/// The same for a full frame on a device that the kernel runs. Its threads take the sender's CPU in the
/// middle of a burst. A delay must still be no longer than the posts that were saved.
const SYSTEM_CALL_DELAY_POSTS: usize = 1;
const MAX_SAVED_POSTS: usize = 128;
/// A post this slow takes a system call, and longer than a frame takes to fill.
const SLOW_POST_NS: u64 = 1000;
/// Otherwise a burst's first frame leaves with this many, so that the receiver can start on it.
const FIRST_FRAME_MESSAGES: usize = 32;
/// The most frames that are held at once, or kept for reuse.
const MAX_FRAMES: usize = 64;

/// The fast path has a frame for messages to join.
#[derive(Clone, Copy)]
pub struct Hold {
    since_ns: u64,
    pub max_messages: usize,
    is_first: bool,
    tag: u8,
    /// Whether its burst has gone on, with a message that the frame had no room for.
    is_full: bool,
}

impl Hold {
    /// The fast path has refused this message.
    pub fn note_refusal(&mut self, tag: u8, parts: Parts<'_>) {
        self.is_full = tag == self.tag && coalesced::can_coalesce(parts);
    }
}

#[derive(Default)]
pub struct Coalescer {
    is_in_tick: bool,
    /// Endpoints that may be holding a frame.
    holders: Vec<EndpointId>,
    spare: Vec<Coalesced>,
    /// The pause ends when the process has sent this many messages.
    resumes_at_messages: u64,
    doublings: u32,
    good_frames: u32,
    saved_posts: usize,
    post_ns: Option<u64>,
    /// The messages held since the timer was started.
    held_messages: u64,
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn coalescer(&mut self) -> &mut Coalescer {
        &mut self.coalescer
    }

    /// How many messages of a burst go at once, before the rest are held.
    pub fn coalescing_threshold(&self) -> u64 {
        let is_paused = self.messages_sent() < self.coalescer.resumes_at_messages;
        let may_hold =
            self.config.coalescing && !is_paused && self.coalescer.holders() < MAX_FRAMES;
        if may_hold { self.config.coalescing_threshold.into() } else { u64::MAX }
    }

    pub fn take_frame(&mut self, tag: u8) -> Coalesced {
        let new = || Coalesced::new(self.config.max_message_bytes());
        self.coalescer.spare.pop().unwrap_or_else(new).start(tag)
    }

    /// An interrupt makes one reading long, so the estimate falls at once and rises slowly.
    pub fn note_post(&mut self, since_ns: u64) {
        let (ns, post_ns) = (self.host().now_ns() - since_ns, &mut self.coalescer.post_ns);
        *post_ns = Some(post_ns.map_or(ns, |before| ns.min((before * 7 + ns) / 8)));
    }

    /// Judges a hold that has ended with `messages` in its frame.
    pub fn end_hold(&mut self, hold: Hold, messages: usize, end_ns: u64) {
        self.counters.held_messages += messages as u64;
        let may_be_preempted = hold.is_full && self.config.posts_by_system_call;
        let delay_posts = if may_be_preempted { SYSTEM_CALL_DELAY_POSTS } else { DELAY_POSTS };
        self.coalescer.judge(hold, messages, end_ns, delay_posts, self.messages_sent());
    }
}

impl Coalescer {
    pub fn holders(&self) -> usize {
        self.holders.len()
    }

    pub fn next_holder(&mut self) -> Option<EndpointId> {
        self.holders.pop()
    }

    /// Whether it is the helper thread that ends holds now, and not the program.
    pub fn set_in_tick(&mut self, is_in_tick: bool) {
        self.is_in_tick = is_in_tick;
    }

    /// Each later frame of a burst may have twice as many messages as the `earlier` one.
    pub fn hold(&mut self, id: EndpointId, tag: u8, earlier: Option<Hold>, since_ns: u64) -> Hold {
        if self.holders.last() != Some(&id) {
            self.holders.push(id);
        }
        let is_slow = self.post_ns >= Some(SLOW_POST_NS);
        let first = if is_slow { MAX_MESSAGES } else { FIRST_FRAME_MESSAGES };
        let max_messages = earlier.map_or(first, |hold| MAX_MESSAGES.min(hold.max_messages * 2));
        Hold { since_ns, max_messages, is_first: earlier.is_none(), tag, is_full: false }
    }

    pub fn give_frame(&mut self, frame: Coalesced) {
        if self.spare.len() < MAX_FRAMES {
            self.spare.push(frame);
        }
    }

    fn judge(
        &mut self,
        hold: Hold,
        messages: usize,
        end_ns: u64,
        delay_posts: usize,
        messages_sent: u64,
    ) {
        let (held_ns, is_alone) = (end_ns - hold.since_ns, hold.is_first && messages == 1);
        self.held_messages += messages as u64;
        // The helper thread may share the sender's core, and have interrupted a burst.
        if self.is_in_tick && held_ns < INTERRUPTION_NS {
            return;
        }
        // An interrupt delays a frame now and then, which is no reason to give up what the rest save.
        let late_posts = self.post_ns.map_or(0, |post_ns| {
            let most_ns = GRACE_NS + (MAKING_NS + post_ns) * messages as u64;
            held_ns.saturating_sub(most_ns).div_ceil(post_ns.max(1)) as usize
        });
        let cost = 1 + delay_posts * late_posts + DELAY_POSTS * usize::from(is_alone);
        if self.is_in_tick || self.saved_posts + messages < cost {
            return self.pause(messages_sent);
        }
        self.saved_posts = (self.saved_posts + messages - cost).min(MAX_SAVED_POSTS);
        self.good_frames += 1;
        if self.good_frames == GOOD_RUN_FRAMES {
            (self.good_frames, self.doublings) = (0, self.doublings.saturating_sub(1));
        }
    }

    /// Judges the wake that started the timer, which has now stopped.
    pub(super) fn judge_wake(&mut self, messages_sent: u64) {
        let saved_ns = mem::take(&mut self.held_messages) * self.post_ns.unwrap_or(0);
        if (1..WAKE_NS).contains(&saved_ns) {
            self.pause(messages_sent);
        }
    }

    fn pause(&mut self, messages_sent: u64) {
        if messages_sent >= self.resumes_at_messages {
            self.resumes_at_messages = messages_sent + (MIN_PAUSE_MESSAGES << self.doublings);
            self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
        }
        (self.good_frames, self.saved_posts) = (0, 0);
    }
}
