//! Messages on their way out: at once where possible, and otherwise through the peer's backlog.
//!
//! The backlog is also where a burst is held for packing. A message there has not been reported as
//! sent, so a blocking send drives progress, which empties it; so does the helper thread's tick.

use super::Transport;
use super::post::{Posting, Source, admit};
use super::schedule::Wait;
use crate::protocol::batch::{Client, Outcome};
use crate::protocol::fabric::{Buffer, Fabric, Operation};
use crate::protocol::frame::{HEADER_BYTES, OWN_TAG, PAYLOAD_OFFSET};
use crate::protocol::lane::{Chore, Lane, LaneId, Role};
use crate::protocol::pack::{self, MAX_PACKED_BYTES};
use crate::protocol::peer::{Health, Link, PeerId, Queued};
use crate::protocol::pool::Fragment;
use crate::protocol::send_queue::{Held, Purpose};

pub(super) const MAX_PACK_BYTES: usize = 16 << 10;

/// A burst's first pack leaves with this many, so that the receiver can start on it. Later ones are
/// as long as the burst has been.
const FIRST_PACK_MESSAGES: usize = 32;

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
    is_inline: bool,
}

impl<M> Link<M> {
    #[inline]
    fn is_clear(&self) -> bool {
        self.backlog.is_empty() && self.unfenced < MESSAGES_PER_FENCE
    }

    /// The messages accepted since the last progress call.
    #[inline]
    fn burst(&self, epoch: u64) -> usize {
        if self.burst_epoch == epoch { self.burst } else { 0 }
    }

    #[inline]
    fn count_accepted(&mut self, epoch: u64) {
        (self.burst, self.burst_epoch) = (self.burst(epoch) + 1, epoch);
    }

    #[inline]
    fn push(&mut self, tag: u8, message: M, bytes: usize) {
        self.backlog.push_back(Queued { tag, bytes: bytes as u32, message });
        self.backlog_bytes += pack::stride_bytes(bytes);
    }
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Hands the device a message that `fill` writes, or returns false without calling it.
    /// Here and below, `tag` is under 255 and `bytes` is no more than the largest queue holds.
    #[inline(always)]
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
        if path.is_inline {
            self.send_frame(path, tag, bytes, None, fill);
        } else if !self.send_buffered(path, tag, bytes, fill) {
            return false;
        }
        self.count_sent_at_once(peer);
        true
    }

    #[inline(never)]
    fn send_buffered(
        &mut self,
        path: Path,
        tag: u8,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Ok(fragment) = self.take_fragment(path.lane, bytes) else { return false };
        self.send_frame(path, tag, bytes, Some(fragment), fill);
        true
    }

    /// A registered buffer for a long message that can probably go at once.
    #[inline]
    pub fn stage(&mut self, peer: PeerId, bytes: usize) -> Option<Staged<F>> {
        if bytes > MAX_PACKED_BYTES { self.stage_long(peer, bytes) } else { None }
    }

    #[inline(never)]
    fn stage_long(&mut self, peer: PeerId, bytes: usize) -> Option<Staged<F>> {
        let link = self.peers.link(peer).filter(|link| link.is_clear())?;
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
                self.count_sent_at_once(peer);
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

    /// Adds a message to the pack that is being held for the peer, or gives it back. It comes back
    /// in a batch when the device has it.
    #[inline(always)]
    pub fn join_pack(
        &mut self,
        peer: PeerId,
        tag: u8,
        message: C::Message,
    ) -> Result<(), C::Message> {
        let bytes = message.as_ref().len();
        match self.peers.link_mut(peer) {
            Some(link)
                if link.is_holding
                    && bytes <= MAX_PACKED_BYTES
                    && pack::HEAD_BYTES + link.backlog_bytes + bytes <= self.max_pack_bytes
                    && link.backlog.len() < FIRST_PACK_MESSAGES.max(link.burst / 2) =>
            {
                link.burst += 1;
                link.push(tag, message, bytes);
                self.counters.held_messages += 1;
                Ok(())
            }
            _ => Err(message),
        }
    }

    /// Takes a message that could not go at once. It comes back in a batch when the device has it.
    #[inline(never)]
    pub fn enqueue(&mut self, peer: PeerId, tag: u8, message: C::Message) {
        debug_assert!(!self.needs_card(peer));
        let Err(message) = self.join_pack(peer, tag, message) else { return };
        if self.peers[peer].health != Health::Alive {
            return self.ready.sent.push((message, Outcome::Unreachable));
        }
        if self.peers.active(peer).is_holding {
            self.run(peer);
        }
        let bytes = message.as_ref().len();
        let link = self.peers.link(peer).expect("the peer is in use");
        let (is_first, is_burst) = (link.backlog.is_empty(), self.is_burst(link, bytes));
        let link = self.peers.active(peer);
        link.count_accepted(self.epoch);
        link.push(tag, message, bytes);
        if is_first && is_burst {
            link.is_holding = true;
            self.counters.held_messages += 1;
            self.make_runnable(peer);
            return self.keep_helper_attentive();
        }
        if is_first {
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

    /// Whether a message should wait for company.
    #[inline]
    fn is_burst(&self, link: &Link<C::Message>, bytes: usize) -> bool {
        let config = &self.plan.config;
        link.burst(self.epoch) >= config.coalescing_threshold as usize
            && config.coalescing
            && bytes <= MAX_PACKED_BYTES
    }

    #[inline(always)]
    fn count_sent_at_once(&mut self, peer: PeerId) {
        self.submit();
        let epoch = self.epoch;
        self.count_sent(peer, 1).count_accepted(epoch);
    }

    #[inline(always)]
    fn count_sent(&mut self, peer: PeerId, messages: usize) -> &mut Link<C::Message> {
        self.counters.messages_sent += messages as u64;
        let link = self.peers.active(peer);
        if self.plan.config.queues.len() > 1 {
            link.unfenced += messages;
        }
        link
    }

    /// The peer's ring if it has room, and otherwise the smallest queue that holds the frame.
    #[inline(always)]
    fn choose_path(&self, link: &Link<C::Message>, bytes: usize) -> Result<Path, Wait> {
        let first = link.lane(Role::FIRST).map(|id| &self.lanes[id]);
        let ring = first.and_then(|lane| lane.outbound.as_ref()).filter(|ring| ring.suits(bytes));
        let (lane, by_ring, framing_bytes) = match (first, ring) {
            (Some(lane), Some(ring)) if ring.has_room(bytes) => (lane, true, ring.framing_bytes()),
            _ => (self.lane_with_credit(link, bytes)?, false, HEADER_BYTES),
        };
        let rail = &self.rails[lane.rail];
        admit(lane, rail, !by_ring)?;
        let is_inline = bytes + framing_bytes <= rail.inline_bytes;
        Ok(Path { lane: lane.id, by_ring, ring_was_full: ring.is_some(), is_inline })
    }

    #[inline(always)]
    fn lane_with_credit(&self, link: &Link<C::Message>, bytes: usize) -> Result<&Lane<F>, Wait> {
        let queue = self.plan.config.queues.iter().position(|queue| bytes <= queue.message_bytes);
        let role = Role::Messages { queue: queue.expect("a message fits the largest queue") };
        let lane = &self.lanes[self.open_lane(link, role)?];
        let is_spent = lane.credits.as_ref().is_some_and(|credits| credits.available() == 0);
        if is_spent { Err(Wait::Credit) } else { Ok(lane) }
    }

    #[inline(always)]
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
        self.post_with(
            path.lane,
            #[inline(always)]
            |lane, scratch, counters| {
                let buffer =
                    fragment.as_mut().map_or(scratch, |fragment| fragment.buffer.bytes_mut());
                fill(&mut buffer[PAYLOAD_OFFSET..PAYLOAD_OFFSET + bytes]);
                let header = lane.next_header(tag);
                let (range, operation, credit) = match &mut lane.outbound {
                    Some(ring) if path.by_ring => {
                        counters.ring_writes += 1;
                        let (range, to) = ring.seal(buffer, bytes, header);
                        (range, Operation::Write(to), false)
                    }
                    _ => {
                        counters.sends += 1;
                        counters.ring_fallbacks += u64::from(path.ring_was_full);
                        if let Some(credits) = &mut lane.credits {
                            credits.spend();
                        }
                        (header.seal(buffer, bytes), Operation::Send, lane.sends_to_shared)
                    }
                };
                counters.header_bytes += (range.end - range.start - bytes) as u64;
                let held = Held { fragment, credit, purpose: Purpose::None };
                Posting { operation, source: Source::Frame(range), held }
            },
        );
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
        let Queued { tag, bytes: first_bytes, .. } = link.backlog[0];
        let alike = link
            .backlog
            .iter()
            .take_while(|queued| self.plan.config.coalescing && queued.tag == tag)
            .map(|queued| queued.bytes as usize)
            .take_while(|&bytes| bytes <= MAX_PACKED_BYTES);
        let (count, bytes) = match pack::measure(alike, self.max_pack_bytes) {
            (0 | 1, _) => (1, first_bytes as usize),
            pack => pack,
        };
        let path = self.choose_path(link, bytes)?;
        let fragment =
            if path.is_inline { None } else { Some(self.take_fragment(path.lane, bytes)?) };

        let mut backlog = std::mem::take(&mut self.peers.active(peer).backlog);
        let mut message_bytes = bytes;
        self.send_frame(path, if count == 1 { tag } else { OWN_TAG }, bytes, fragment, |frame| {
            let messages = backlog.iter().take(count).map(|queued| queued.message.as_ref());
            match count {
                1 => frame.copy_from_slice(backlog[0].message.as_ref()),
                _ => message_bytes = pack::write(frame, tag, messages),
            }
        });
        if count > 1 {
            self.counters.packs += 1;
            self.counters.packed_messages += count as u64;
            self.counters.header_bytes += (bytes - message_bytes) as u64;
        }
        let last_bytes = backlog[count - 1].bytes as usize;
        let earlier_bytes = if count == 1 { 0 } else { bytes - pack::HEAD_BYTES - last_bytes };
        self.ready
            .sent
            .extend(backlog.drain(..count).map(|queued| (queued.message, Outcome::Done)));
        let link = self.count_sent(peer, count);
        link.backlog_bytes -= earlier_bytes + pack::stride_bytes(last_bytes);
        link.backlog = backlog;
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
