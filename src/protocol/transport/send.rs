//! Messages on their way out: at once where possible, and otherwise through the peer's backlog.
//!
//! The backlog is also where a burst is held for packing. A message there has not been reported as
//! sent, so a blocking send drives progress, which empties it; so does the helper thread's tick.

use super::Transport;
use super::post::Source;
use super::schedule::Wait;
use crate::protocol::batch::{Client, Outcome};
use crate::protocol::fabric::{Buffer, Fabric, Operation};
use crate::protocol::frame::{HEADER_BYTES, OWN_TAG, PAYLOAD_OFFSET};
use crate::protocol::lane::{Chore, LaneId, Role};
use crate::protocol::pack;
use crate::protocol::peer::{Health, Link, PeerId, Queued};
use crate::protocol::pool::Fragment;
use crate::protocol::send_queue::{Held, Purpose};

/// The longest message worth a second copy to share a request: 2 KiB and ob1's header.
const MAX_PACKED_BYTES: usize = 2048 + 96;
const MAX_PACK_BYTES: usize = 16 << 10;

/// Past this much in a backlog, the layer above should hold later fragments back.
const CONGESTED_BYTES: usize = 1 << 20;

/// With several queues, one can overtake another. A fence after this many messages, which must
/// complete before the next, keeps that far below the wrap of ob1's sequence numbers.
const MESSAGES_PER_FENCE: usize = 4096;

/// A registered buffer that a message is written into before it is sent, to save a copy.
pub struct Staged<F: Fabric> {
    fragment: Fragment<F::Buffer>,
    rail: usize,
}

impl<F: Fabric> Staged<F> {
    /// Room for at least the length that was asked for.
    pub fn payload(&mut self) -> &mut [u8] {
        &mut self.fragment.buffer.bytes_mut()[PAYLOAD_OFFSET..]
    }
}

/// The way that a frame will go.
#[derive(Clone, Copy)]
struct Path {
    lane: LaneId,
    by_ring: bool,
    ring_was_full: bool,
    framing_bytes: usize,
}

impl<M> Link<M> {
    #[inline]
    fn is_clear(&self) -> bool {
        self.backlog.is_empty() && self.unfenced < MESSAGES_PER_FENCE
    }
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Hands the device a message that `fill` writes, or returns false without calling it.
    /// Here and below, `tag` is under 255 and `bytes` is no more than the largest queue holds.
    #[inline]
    pub fn send_now(
        &mut self,
        peer: PeerId,
        tag: u8,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(link) = self.peers.link(peer) else { return false };
        if !link.is_clear() || self.is_burst(link, bytes) {
            return false;
        }
        let Ok(path) = self.choose_path(link, bytes) else { return false };
        let Ok(fragment) = self.frame_buffer(path.lane, bytes, path.framing_bytes) else {
            return false;
        };
        self.send_frame(path, tag, bytes, fragment, fill);
        self.submit();
        self.count_sent(peer, 1);
        true
    }

    /// A registered buffer for a long message that can probably go at once.
    pub fn stage(&mut self, peer: PeerId, bytes: usize) -> Option<Staged<F>> {
        let link =
            self.peers.link(peer).filter(|link| bytes > MAX_PACKED_BYTES && link.is_clear())?;
        let lane = self.choose_path(link, bytes).ok()?.lane;
        let fragment = self.take_fragment(lane, bytes).ok()?;
        Some(Staged { fragment, rail: self.lanes[lane].rail })
    }

    /// Hands the device a staged message, or gives the buffer back. The caller then copies the
    /// message out, unstages and enqueues: a backlog that held buffers could wait for itself.
    pub fn send_staged(
        &mut self,
        peer: PeerId,
        tag: u8,
        staged: Staged<F>,
        bytes: usize,
    ) -> Result<(), Staged<F>> {
        let link = self.peers.link(peer).filter(|link| link.is_clear());
        match link.map(|link| self.choose_path(link, bytes)) {
            Some(Ok(path)) if self.lanes[path.lane].rail == staged.rail => {
                self.send_frame(path, tag, bytes, Some(staged.fragment), |_| {});
                self.submit();
                self.count_sent(peer, 1);
                Ok(())
            }
            _ => Err(staged),
        }
    }

    pub fn unstage(&mut self, staged: Staged<F>) {
        self.rails[staged.rail].pool.give(staged.fragment);
        while let Some(peer) = self.next_waiter() {
            self.run(peer);
        }
    }

    /// Takes a message that could not go at once. It comes back in a batch when the device has it.
    #[inline]
    pub fn enqueue(&mut self, peer: PeerId, tag: u8, message: C::Message) {
        debug_assert!(!self.needs_card(peer));
        if self.peers[peer].health != Health::Alive {
            return self.ready.sent.push((message, Outcome::Unreachable));
        }
        let bytes = message.as_ref().len();
        let pack_bytes = self.max_pack_bytes();
        let link = self.peers.active(peer);
        if link.is_holding && pack::HEAD_BYTES + link.backlog_bytes + bytes > pack_bytes {
            self.run(peer);
        }
        let link = self.peers.link(peer).expect("the peer is in use");
        let is_blocked = !link.backlog.is_empty() && !link.is_holding;
        let is_held = !is_blocked && self.is_burst(link, bytes);
        let link = self.peers.active(peer);
        link.backlog.push_back(Queued { tag, message });
        link.backlog_bytes += pack::stride_bytes(bytes);
        if is_held {
            link.is_holding = true;
            self.counters.held_messages += 1;
            self.make_runnable(peer);
            self.keep_helper_attentive();
            return;
        }
        if !is_blocked {
            self.run(peer);
        }
        self.counters.queued_messages += u64::from(!self.peers.active(peer).backlog.is_empty());
    }

    /// Returns a message that has gone in the next batch, for a caller that wants a call back.
    pub fn report_sent(&mut self, message: C::Message) {
        self.ready.sent.push((message, Outcome::Done));
    }

    pub fn is_congested(&self, peer: PeerId) -> bool {
        self.peers.link(peer).is_some_and(|link| link.backlog_bytes >= CONGESTED_BYTES)
    }

    #[inline]
    fn max_pack_bytes(&self) -> usize {
        self.plan.config.max_message_bytes().min(MAX_PACK_BYTES)
    }

    /// Whether a message should wait for company.
    #[inline]
    fn is_burst(&self, link: &Link<C::Message>, bytes: usize) -> bool {
        let config = &self.plan.config;
        let burst = if link.burst_epoch == self.epoch { link.burst } else { 0 };
        burst >= config.coalescing_threshold && config.coalescing && bytes <= MAX_PACKED_BYTES
    }

    #[inline]
    fn count_sent(&mut self, peer: PeerId, messages: usize) {
        self.counters.messages_sent += messages as u64;
        let link = self.peers.active(peer);
        let burst = if link.burst_epoch == self.epoch { link.burst } else { 0 };
        (link.burst, link.burst_epoch) = (burst.saturating_add(1), self.epoch);
        if self.plan.config.queues.len() > 1 {
            link.unfenced += messages;
        }
    }

    /// The peer's ring if it has room, and otherwise the smallest queue that holds the frame.
    #[inline]
    fn choose_path(&self, link: &Link<C::Message>, bytes: usize) -> Result<Path, Wait> {
        let mut ring_was_full = false;
        if let Some(lane) = link.lane(Role::FIRST)
            && let Some(ring) = self.lanes[lane].outbound.as_ref().filter(|ring| ring.suits(bytes))
        {
            if ring.has_room(bytes) {
                self.admit(lane, false)?;
                let framing_bytes = ring.framing_bytes();
                return Ok(Path { lane, by_ring: true, ring_was_full, framing_bytes });
            }
            ring_was_full = true;
        }
        let queues = &self.plan.config.queues;
        let queue = queues.iter().position(|queue| bytes <= queue.message_bytes);
        let role = Role::Messages { queue: queue.expect("a message fits the largest queue") };
        let lane = self.open_lane(link, role)?;
        if self.lanes[lane].credits.as_ref().is_some_and(|credits| credits.available() == 0) {
            return Err(Wait::Credit);
        }
        self.admit(lane, true)?;
        Ok(Path { lane, by_ring: false, ring_was_full, framing_bytes: HEADER_BYTES })
    }

    #[inline]
    pub(super) fn open_lane(&self, link: &Link<C::Message>, role: Role) -> Result<LaneId, Wait> {
        link.lane(role).filter(|&lane| self.lanes[lane].can_send()).ok_or(Wait::Connection(role))
    }

    #[inline(always)]
    fn send_frame(
        &mut self,
        path: Path,
        tag: u8,
        bytes: usize,
        mut fragment: Option<Fragment<F::Buffer>>,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let buffer = match &mut fragment {
            Some(fragment) => fragment.buffer.bytes_mut(),
            None => &mut self.scratch,
        };
        fill(&mut buffer[PAYLOAD_OFFSET..PAYLOAD_OFFSET + bytes]);
        let lane = &mut self.lanes[path.lane];
        let header = lane.next_header(tag);
        self.counters.header_bytes += path.framing_bytes as u64;
        let (range, operation, credit) = match &mut lane.outbound {
            Some(ring) if path.by_ring => {
                self.counters.ring_writes += 1;
                let (range, to) = ring.seal(buffer, bytes, header);
                (range, Operation::Write(to), false)
            }
            _ => {
                self.counters.sends += 1;
                self.counters.ring_fallbacks += u64::from(path.ring_was_full);
                if let Some(credits) = &mut lane.credits {
                    credits.spend();
                }
                (header.seal(buffer, bytes), Operation::Send, lane.sends_to_shared)
            }
        };
        let held = Held { fragment, credit, purpose: Purpose::None };
        self.post(path.lane, operation, Source::Frame(range), held);
    }

    pub(super) fn send_backlog(&mut self, peer: PeerId) -> Result<(), Wait> {
        while !self.peers.active(peer).backlog.is_empty() {
            self.fence_if_due(peer)?;
            self.send_from_backlog(peer)?;
        }
        Ok(())
    }

    /// Sends one frame: the first message, with as many of the next as can share it.
    fn send_from_backlog(&mut self, peer: PeerId) -> Result<(), Wait> {
        let link = self.peers.link(peer).expect("the peer is in use");
        let Queued { tag, ref message } = link.backlog[0];
        let alike = link
            .backlog
            .iter()
            .take_while(|queued| self.plan.config.coalescing && queued.tag == tag)
            .map(|queued| queued.message.as_ref().len())
            .take_while(|&bytes| bytes <= MAX_PACKED_BYTES);
        let (count, bytes) = match pack::measure(alike, self.max_pack_bytes()) {
            (0 | 1, _) => (1, message.as_ref().len()),
            pack => pack,
        };
        let path = self.choose_path(link, bytes)?;
        let fragment = self.frame_buffer(path.lane, bytes, path.framing_bytes)?;

        let mut backlog = std::mem::take(&mut self.peers.active(peer).backlog);
        let messages = backlog.iter().take(count).map(|queued| queued.message.as_ref());
        if count == 1 {
            let message = backlog[0].message.as_ref();
            self.send_frame(path, tag, bytes, fragment, |frame| frame.copy_from_slice(message));
        } else {
            self.send_frame(path, OWN_TAG, bytes, fragment, |frame| {
                pack::write(frame, tag, messages)
            });
            self.counters.packs += 1;
            self.counters.packed_messages += count as u64;
            self.counters.header_bytes += bytes as u64;
        }
        let link = self.peers.active(peer);
        for Queued { message, .. } in backlog.drain(..count) {
            let message_bytes = message.as_ref().len();
            link.backlog_bytes -= pack::stride_bytes(message_bytes);
            self.counters.header_bytes -= if count == 1 { 0 } else { message_bytes as u64 };
            self.ready.sent.push((message, Outcome::Done));
        }
        link.backlog = backlog;
        self.count_sent(peer, count);
        Ok(())
    }

    fn fence_if_due(&mut self, peer: PeerId) -> Result<(), Wait> {
        let link = self.peers.active(peer);
        if link.unfenced < MESSAGES_PER_FENCE {
            return Ok(());
        }
        if link.fences > 0 {
            return Err(Wait::Owed);
        }
        link.unfenced = 0;
        for queue in 0..self.plan.config.queues.len() {
            let link = self.peers.active(peer);
            if let Some(lane) = link.lane(Role::Messages { queue })
                && self.lanes[lane].can_send()
            {
                link.fences += 1;
                self.add_chore(lane, Chore::Read(Purpose::Fence));
            }
        }
        Ok(())
    }
}
