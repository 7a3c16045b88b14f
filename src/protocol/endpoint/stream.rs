//! An endpoint's messages, in order: at once where possible, held for a moment in a burst, and
//! otherwise through the backlog, which nothing overtakes.

mod holding;

use super::*;

/// Past this much in a backlog, the layer above should hold later fragments back.
const CONGESTED_BYTES: usize = 1 << 20;
/// With several queues, one can overtake another. An ordering read after this many messages, which
/// must complete before the next, keeps that far below the wrap of ob1's sequence numbers.
const MESSAGES_PER_ORDERING_READ: u64 = 4096;

#[derive_where(Default)]
pub(super) struct Stream<F: Fabric, C: Client> {
    fast_path: Arc<Lock<FastPath<F>>>,
    hold: Option<Hold>,
    /// A bit for each queue whose last queue pair left frames uncounted. Nothing may overtake those.
    interrupted: u8,
    /// Frames that the peer turned out to lack. They go first.
    replays: VecDeque<Replay>,
    pieces: Pieces,
    /// A frame that takes no more messages, and goes before the backlog.
    released: Option<Coalesced>,
    /// Messages that wait in ordinary memory, each with its tag.
    backlog: VecDeque<(u8, C::Message)>,
    backlog_bytes: usize,
    /// How many messages the queue pairs had sent at the last ordering reads.
    ordered_messages: u64,
}

impl<F: Fabric, C: Client> Stream<F, C> {
    pub fn share_fast_path(&self) -> Arc<Lock<FastPath<F>>> {
        Arc::clone(&self.fast_path)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
    }

    /// Whether a message that was accepted is not with the device.
    pub fn has_unposted(&self) -> bool {
        self.hold.is_some()
            || self.released.is_some()
            || self.backlog.len() + self.replays.len() > 0
            || !self.pieces.is_empty()
    }

    /// Those that wait for a resource or a connection. A frame that is to be replayed counts as one.
    pub fn queued_messages(&self) -> usize {
        let released = self.released.as_ref().map_or(0, Coalesced::messages);
        self.replays.len() + usize::from(!self.pieces.is_empty()) + released + self.backlog.len()
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted != 0
    }

    pub fn set_interrupted(&mut self, role: Role, is_interrupted: bool) {
        if let Role::Messages { queue } = role {
            self.interrupted = self.interrupted & !(1 << queue) | u8::from(is_interrupted) << queue;
        }
    }

    pub fn forget_interruptions(&mut self) {
        self.interrupted = 0;
    }

    /// These were sent before any that still wait to be sent again.
    pub fn replay_first(&mut self, frames: Vec<Replay>) {
        frames.into_iter().rev().for_each(|frame| self.replays.push_front(frame));
    }

    /// Moves the backlog's first messages into one frame, and says whether they could share one.
    fn coalesce_backlog(&mut self, btl: &mut Btl<F, C>, tag: u8) -> bool {
        let fits = |it: &&(u8, C::Message)| it.0 == tag && can_coalesce(it.1.parts());
        if !btl.config().coalescing || self.backlog.iter().take(2).filter(fits).count() < 2 {
            return false;
        }
        let mut frame = btl.take_frame(tag);
        while self.backlog.front().is_some_and(|(tag, it)| frame.push(*tag, it.parts())) {
            self.report_first(btl, Outcome::Done);
        }
        self.released = Some(frame).filter(|frame| frame.messages() > 0);
        self.released.is_some()
    }

    fn report_first(&mut self, btl: &mut Btl<F, C>, outcome: Outcome) {
        let (_, message) = self.backlog.pop_front().expect("the backlog has a message");
        self.backlog_bytes -= coalesced::stride_bytes(bytes_in(message.parts()));
        btl.report(Report::Sent(message, outcome));
    }

    /// Gives up every message that has not been posted. No queue pair may be serving the fast path.
    pub fn abandon(&mut self, btl: &mut Btl<F, C>, outcome: Outcome) {
        *self.fast_path.lock().held() = None;
        self.pieces = Pieces::default();
        (self.hold, self.released, self.ordered_messages, self.interrupted, self.replays) =
            Default::default();
        (0..self.backlog.len()).for_each(|_| self.report_first(btl, outcome));
    }
}

impl<F: Fabric, C: Client> Endpoint<F, C> {
    pub fn is_congested(&self) -> bool {
        self.stream.backlog_bytes >= CONGESTED_BYTES
    }

    pub fn is_open_with_no_backlog(&mut self) -> bool {
        !self.stream.has_unposted() && self.qps.open(Role::FIRST).is_ok()
    }

    /// Posts or holds a message, unless it would have to wait. It is this one of its `burst`.
    pub fn try_send(&mut self, btl: &mut Btl<F, C>, tag: u8, parts: Parts<'_>, burst: u64) -> bool {
        let earlier = self.stream.hold;
        if let Some(hold) = &mut self.stream.hold {
            hold.note_refusal(tag, parts);
            self.release_held(btl);
        }
        // Whoever has sent must be able to connect again, and so needs the modex entry.
        let is_ready =
            self.health == Health::Alive && self.is_resolved && !self.stream.is_interrupted();
        if !is_ready || self.stream.has_unposted() || self.is_due_for_reads(btl) {
            return false;
        }
        if bytes_in(parts) > btl.config().max_message_bytes() {
            return self.try_send_in_pieces(btl, tag, parts);
        }
        let is_in_burst = burst > btl.config().coalescing_threshold.into();
        if is_in_burst && burst > self.threshold(btl) && self.try_hold(btl, tag, parts, earlier) {
            return true;
        }
        let is_posted = post(&mut self.qps, btl, (tag, 1, parts)).is_ok();
        if is_posted {
            self.grant_budget(btl, bytes_in(parts));
        }
        is_posted
    }

    #[inline(never)]
    fn try_send_in_pieces(&mut self, btl: &mut Btl<F, C>, tag: u8, parts: Parts<'_>) -> bool {
        let is_taken = self.stream.pieces.send(&mut self.qps, btl, (tag, parts));
        if !self.stream.pieces.is_empty() {
            self.schedule(btl);
        }
        is_taken.is_ok()
    }

    /// How many messages of a burst go at once. The fast path has no budget afterwards.
    fn threshold(&mut self, btl: &mut Btl<F, C>) -> u64 {
        let Ok(first) = self.qps.open(Role::FIRST) else { return u64::MAX };
        first.take_back_budget(btl.rail(first.id()));
        btl.coalescing_threshold()
    }

    /// For more messages like the last, which had `bytes`.
    #[inline(never)]
    fn grant_budget(&mut self, btl: &mut Btl<F, C>, bytes: usize) {
        let (max_burst, max_bytes) = (self.threshold(btl), btl.config().queues[0].message_bytes);
        let Ok(first) = self.qps.open(Role::FIRST) else { return };
        if bytes <= max_bytes {
            first.grant_buffers(btl.rail(first.id()), bytes, max_burst);
        }
        if bytes <= MAX_BUDGET_BYTES {
            first.grant_budget(btl.rail(first.id()), max_bytes, max_burst);
        }
    }

    #[cold]
    fn post_replays(&mut self, btl: &mut Btl<F, C>) -> Posted {
        if self.stream.is_interrupted() {
            let role = Role::Messages { queue: self.stream.interrupted.trailing_zeros() as u8 };
            return if self.stream.has_unposted() { Err(Wait::Connection(role)) } else { Ok(()) };
        }
        while !self.stream.replays.is_empty() {
            if self.is_due_for_reads(btl) {
                self.post_ordering_reads(btl)?;
            }
            let (tag, payload) = &self.stream.replays[0];
            let messages = coalesced::count(&payload[..], *tag, 0).into();
            post_later(&mut self.qps, btl, (*tag, messages, [payload, &[]]))?;
            btl.counters().replayed_frames += 1;
            self.stream.replays.pop_front();
        }
        Ok(())
    }

    fn post_released(&mut self, btl: &mut Btl<F, C>) -> Posted {
        if self.stream.is_interrupted() || !self.stream.replays.is_empty() {
            self.post_replays(btl)?;
        }
        self.stream.pieces.post(&mut self.qps, btl)?;
        let Some(frame) = &mut self.stream.released else { return Ok(()) };
        let messages = frame.messages();
        let (tag, bytes) = frame.finish();
        post_later(&mut self.qps, btl, (tag, messages, [bytes, &[]]))?;
        if messages > 1 {
            count_coalesced(btl, frame);
        }
        self.stream.released.take().into_iter().for_each(|it| btl.coalescer().give_frame(it));
        Ok(())
    }

    /// Takes any message for an endpoint that is resolved. It comes back in a report.
    pub fn queue(&mut self, btl: &mut Btl<F, C>, tag: u8, message: C::Message) {
        if self.health != Health::Alive {
            return btl.report(Report::Sent(message, Outcome::Unreachable));
        }
        self.release_held(btl);
        self.qps.take_back_budgets(btl.rails());
        self.stream.backlog_bytes += coalesced::stride_bytes(bytes_in(message.parts()));
        self.stream.backlog.push_back((tag, message));
        if self.stream.backlog.len() == 1 {
            self.run(btl);
        }
        btl.counters().queued_messages += u64::from(!self.stream.backlog.is_empty());
    }

    /// Posts all that is neither held nor blocked.
    pub(super) fn post_messages(&mut self, btl: &mut Btl<F, C>) -> Posted {
        loop {
            self.post_released(btl)?;
            let Some(&(tag, _)) = self.stream.backlog.front() else { return Ok(()) };
            if self.is_due_for_reads(btl) {
                self.post_ordering_reads(btl)?;
            }
            if self.stream.coalesce_backlog(btl, tag) {
                continue;
            }
            let parts = self.stream.backlog[0].1.parts();
            if bytes_in(parts) > btl.config().max_message_bytes() {
                self.stream.pieces.send(&mut self.qps, btl, (tag, parts))?;
            } else {
                post_later(&mut self.qps, btl, (tag, 1, parts))?;
            }
            self.stream.report_first(btl, Outcome::Done);
        }
    }

    fn is_due_for_reads(&mut self, btl: &Btl<F, C>) -> bool {
        let mut unordered = || self.qps.messages_sent().abs_diff(self.stream.ordered_messages);
        btl.config().queues.len() > 1 && unordered() >= MESSAGES_PER_ORDERING_READ
    }

    fn post_ordering_reads(&mut self, btl: &mut Btl<F, C>) -> Posted {
        if self.qps.live().any(|qp| qp.has_ordering_read()) {
            return Err(Wait::Completion);
        }
        for qp in self.qps.live().filter(|qp| !qp.id().is_rma() && qp.can_send()) {
            qp.queue(Pending::Read(Purpose::OrderingRead));
            // One that is blocked is owed a completion, after which it is tried again.
            _ = qp.post_pending(btl.rail(qp.id()));
        }
        self.stream.ordered_messages = self.qps.messages_sent();
        Ok(())
    }
}

fn count_coalesced<F: Fabric>(btl: &mut Btl<F, impl Client>, frame: &Coalesced) {
    if frame.messages() > 1 {
        btl.counters().packs += 1;
        btl.counters().packed_messages += frame.messages() as u64;
    }
    btl.counters().header_bytes += (frame.filled_bytes() - frame.message_bytes()) as u64;
}

/// One copy of [`post`] for all but a message that goes at once.
#[inline(never)]
pub(super) fn post_later<F: Fabric>(
    qps: &mut Qps<F>,
    btl: &mut Btl<F, impl Client>,
    it: Contents,
) -> Posted {
    post(qps, btl, it)
}

/// Posts a frame: to the peer's ring if that has room, and otherwise to the smallest queue for it.
#[inline(always)]
fn post<F: Fabric>(qps: &mut Qps<F>, btl: &mut Btl<F, impl Client>, it: Contents) -> Posted {
    let (mut first, bytes) = (qps.open(Role::FIRST), bytes_in(it.2));
    let has_room = first.as_mut().ok().and_then(|qp| qp.ring_has_room(btl.rail(qp.id()), bytes));
    let queue = btl.config().queues.iter().take_while(|it| it.message_bytes < bytes).count() as u8;
    let by_ring = has_room == Some(true);
    let qp = if by_ring || queue == 0 { first? } else { qps.open(Role::Messages { queue })? };
    qp.send_frame(btl.rail(qp.id()), by_ring, it)?;
    btl.counters().ring_fallbacks += u64::from(has_room == Some(false));
    Ok(())
}
