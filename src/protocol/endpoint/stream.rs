//! An endpoint's messages, in order: at once where possible, held for a moment in a burst, and
//! otherwise through the backlog, which nothing overtakes.

use std::collections::VecDeque;
use std::sync::Arc;

use super::coalescer::Verdict;
use super::context::{Client, Context, Outcome, Report};
use super::qps::{Qps, Wait};
use crate::lock::Lock;
use crate::protocol::fabric::{Fabric, Host};
use crate::protocol::ids::EndpointId;
use crate::protocol::qp::{Blocked, FastPath, MAX_BUDGET_BYTES, Payload, Role};
use crate::protocol::rail::SendBuffer;
use crate::protocol::wire::Parts;
use crate::protocol::wire::coalesced::{self, Coalesced, MAX_MESSAGE_BYTES};

/// A burst's first frame leaves with this many, so that the receiver can start on it. Each later
/// one may have twice as many as the last.
const FIRST_FRAME_MESSAGES: usize = 32;

/// Past this much in a backlog, the layer above should hold later fragments back.
const CONGESTED_BYTES: usize = 1 << 20;

/// With several queues, one can overtake another. An ordering read after this many messages, which
/// must complete before the next, keeps that far below the wrap of ob1's sequence numbers.
const MESSAGES_PER_ORDERING_READ: u64 = 4096;

/// The fast path has a frame for messages to join.
#[derive(Clone, Copy)]
struct Hold {
    since_ns: u64,
    max_messages: usize,
}

pub struct Stream<F: Fabric, C: Client> {
    id: EndpointId,
    fast_path: Arc<Lock<FastPath<F>>>,
    hold: Option<Hold>,
    /// A frame that takes no more messages, and goes before the backlog.
    released: Option<Coalesced>,
    /// Messages that wait in ordinary memory, each with its tag.
    backlog: VecDeque<(u8, C::Message)>,
    backlog_bytes: usize,
    /// How many messages the queue pairs had sent at the last ordering reads.
    ordered_messages: u64,
}

impl<F: Fabric, C: Client> Stream<F, C> {
    pub fn new(id: EndpointId, fast_path: Arc<Lock<FastPath<F>>>) -> Self {
        let backlog = VecDeque::new();
        Self {
            id,
            fast_path,
            hold: None,
            released: None,
            backlog,
            backlog_bytes: 0,
            ordered_messages: 0,
        }
    }

    /// Whether every message that was accepted is with the device.
    pub fn is_empty(&self) -> bool {
        self.hold.is_none() && self.released.is_none() && self.backlog.is_empty()
    }

    pub fn is_congested(&self) -> bool {
        self.backlog_bytes >= CONGESTED_BYTES
    }

    pub fn backlog(&self) -> (usize, usize) {
        (self.backlog.len(), self.backlog_bytes)
    }

    /// Posts or holds a message, unless it would have to wait. It is this one of its `burst`.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        qps: &mut Qps<F>,
        context: &mut Context<F, C>,
        tag: u8,
        payload: Payload<'_, F::Buffer>,
        burst: u64,
    ) -> bool {
        let earlier = self.hold;
        if earlier.is_some() {
            self.release(qps, context);
        }
        if !self.is_empty() || self.is_due_for_ordering(qps, context) {
            return false;
        }
        let bytes = payload.bytes();
        if burst > context.config.coalescing_threshold.into()
            && bytes <= MAX_MESSAGE_BYTES
            && let Payload::Parts(parts) = payload
            && self.try_hold(qps, context, tag, parts, earlier)
        {
            return true;
        }
        let is_posted = post(qps, context, (tag, 1), payload).is_ok();
        if is_posted && bytes <= MAX_BUDGET_BYTES {
            grant_budget(qps, context);
        }
        is_posted
    }

    #[inline(never)]
    fn try_hold(
        &mut self,
        qps: &mut Qps<F>,
        context: &mut Context<F, C>,
        tag: u8,
        parts: Parts<'_>,
        earlier: Option<Hold>,
    ) -> bool {
        let Ok(first) = qps.open(Role::FIRST) else { return false };
        let rail = &mut context.rails[first.rail()];
        first.sender_mut().take_back_budget(rail);
        let messages_sent = context.messages_sent();
        if !context.coalescer.may_hold(messages_sent) {
            return false;
        }
        let max_messages = earlier.map_or(FIRST_FRAME_MESSAGES, |hold| hold.max_messages * 2);
        let mut frame = context.coalescer.take_frame(tag, max_messages);
        if !frame.push(tag, parts) {
            context.coalescer.give_frame(frame);
            return false;
        }
        self.fast_path.lock().held = Some(frame);
        context.coalescer.add_holder(self.id);
        context.tasks.ask_for_tick();
        let max_messages = max_messages.min(coalesced::MAX_MESSAGES);
        self.hold = Some(Hold { since_ns: context.host.now_ns(), max_messages });
        true
    }

    /// Ends the hold, if there is one, and posts its frame if that can be done now.
    #[inline(never)]
    pub fn release(&mut self, qps: &mut Qps<F>, context: &mut Context<F, C>) {
        let Some(Hold { since_ns, max_messages }) = self.hold.take() else { return };
        let frame = self.fast_path.lock().held.take().expect("a hold has its frame");
        let messages = self.released.insert(frame).messages();
        context.counters.held_messages += messages as u64;
        let before_ns = context.host.now_ns();
        // The endpoint finds out later what it waits for.
        let is_posted = self.post_released(qps, context).is_ok();
        let verdict = Verdict {
            messages,
            is_alone: (messages, max_messages) == (1, FIRST_FRAME_MESSAGES),
            held_ns: before_ns - since_ns,
            post_ns: is_posted.then(|| context.host.now_ns() - before_ns),
        };
        let messages_sent = context.messages_sent();
        context.coalescer.judge(verdict, messages_sent);
    }

    fn post_released(&mut self, qps: &mut Qps<F>, context: &mut Context<F, C>) -> Result<(), Wait> {
        let Some(frame) = &mut self.released else { return Ok(()) };
        let (messages, message_bytes) = (frame.messages(), frame.message_bytes());
        let (tag, bytes) = frame.finish();
        post_bytes(qps, context, (tag, messages), bytes)?;
        if messages > 1 {
            context.counters.packs += 1;
            context.counters.packed_messages += messages as u64;
            context.counters.header_bytes += (bytes.len() - message_bytes) as u64;
        }
        self.released.take().into_iter().for_each(|frame| context.coalescer.give_frame(frame));
        Ok(())
    }

    /// A send buffer for a long message that can probably go at once.
    pub fn take_buffer(
        &self,
        qps: &mut Qps<F>,
        context: &mut Context<F, C>,
        bytes: usize,
    ) -> Option<SendBuffer<F::Buffer>> {
        let qp = qps.open(queue_for(context, bytes)).ok().filter(|_| self.is_empty())?;
        let rail = &mut context.rails[qp.rail()];
        qp.sender_mut().admit(rail, false).ok()?;
        qp.sender_mut().take_buffer(rail, bytes).ok()
    }

    /// Puts a message at the end of the backlog.
    pub fn push(&mut self, qps: &mut Qps<F>, context: &mut Context<F, C>, tag: u8, it: C::Message) {
        self.release(qps, context);
        if let Some(first) = qps.in_role(Role::FIRST) {
            let rail = &mut context.rails[first.rail()];
            first.sender_mut().take_back_budget(rail);
        }
        self.backlog_bytes += coalesced::stride_bytes(it.as_ref().len());
        self.backlog.push_back((tag, it));
    }

    /// Posts all that is neither held nor blocked.
    pub fn post_all(&mut self, qps: &mut Qps<F>, context: &mut Context<F, C>) -> Result<(), Wait> {
        loop {
            self.post_released(qps, context)?;
            let Some(&(tag, _)) = self.backlog.front() else { return Ok(()) };
            if self.is_due_for_ordering(qps, context) {
                self.ordered_messages = queue_ordering_reads(qps, context)?;
            }
            if !self.has_company(context) || !self.coalesce_backlog(context, tag) {
                let message = &self.backlog[0].1;
                post_bytes(qps, context, (tag, 1), message.as_ref())?;
                self.report_first(context, Outcome::Done);
            }
        }
    }

    /// Whether the backlog's first two messages may share a frame.
    fn has_company(&self, context: &Context<F, C>) -> bool {
        let (mut first_two, config) = (self.backlog.iter().take(2), &context.config);
        let fits = |(tag, message): &(u8, C::Message)| {
            *tag == self.backlog[0].0 && message.as_ref().len() <= MAX_MESSAGE_BYTES
        };
        config.coalescing && self.backlog.len() > 1 && first_two.all(fits)
    }

    /// Moves messages from the backlog into one frame, and says whether any would fit.
    fn coalesce_backlog(&mut self, context: &mut Context<F, C>, tag: u8) -> bool {
        let mut frame = context.coalescer.take_frame(tag, usize::MAX);
        while self.backlog.front().is_some_and(|(tag, it)| frame.push(*tag, [it.as_ref(), &[]])) {
            self.report_first(context, Outcome::Done);
        }
        match frame.messages() {
            0 => context.coalescer.give_frame(frame),
            _ => self.released = Some(frame),
        }
        self.released.is_some()
    }

    fn report_first(&mut self, context: &mut Context<F, C>, outcome: Outcome) {
        let (_, message) = self.backlog.pop_front().expect("the backlog has a message");
        self.backlog_bytes -= coalesced::stride_bytes(message.as_ref().len());
        context.reports.push_back(Report::Sent(message, outcome));
    }

    fn is_due_for_ordering(&self, qps: &Qps<F>, context: &Context<F, C>) -> bool {
        context.config.queues.len() > 1
            && messages_sent(qps).abs_diff(self.ordered_messages) >= MESSAGES_PER_ORDERING_READ
    }

    /// Gives up every message that has not been posted.
    pub fn abandon(&mut self, context: &mut Context<F, C>, outcome: Outcome) {
        self.fast_path.lock().held = None;
        (self.hold, self.released, self.ordered_messages) = (None, None, 0);
        while !self.backlog.is_empty() {
            self.report_first(context, outcome);
        }
    }
}

fn messages_sent<F: Fabric>(qps: &Qps<F>) -> u64 {
    qps.live().map(|qp| qp.sender().messages()).sum()
}

/// Says how many messages the reads follow.
fn queue_ordering_reads<F: Fabric, C: Client>(
    qps: &mut Qps<F>,
    context: &mut Context<F, C>,
) -> Result<u64, Wait> {
    if qps.live().any(|qp| qp.ordering_reads() > 0) {
        return Err(Blocked::Completion.into());
    }
    for qp in qps.iter_mut().filter(|qp| qp.role().is_messages() && qp.can_send()) {
        qp.queue_ordering_read();
        // One that is blocked is owed a completion, after which it is tried again.
        _ = qp.post_pending(&mut context.rails[qp.rail()]);
    }
    Ok(messages_sent(qps))
}

/// The smallest queue that holds a frame.
fn queue_for<F: Fabric, C: Client>(context: &Context<F, C>, bytes: usize) -> Role {
    let queue = context.config.queues.iter().position(|queue| bytes <= queue.message_bytes);
    Role::Messages { queue: queue.expect("a message fits the largest queue") as u8 }
}

/// One copy of [`post`] for all but a message that goes at once.
#[inline(never)]
fn post_bytes<F: Fabric, C: Client>(
    qps: &mut Qps<F>,
    context: &mut Context<F, C>,
    contents: (u8, usize),
    bytes: &[u8],
) -> Result<(), Wait> {
    post(qps, context, contents, Payload::Parts([bytes, &[]]))
}

/// Posts a frame: to the peer's ring if that has room, and otherwise as a SEND.
#[inline(always)]
fn post<F: Fabric, C: Client>(
    qps: &mut Qps<F>,
    context: &mut Context<F, C>,
    contents: (u8, usize),
    payload: Payload<'_, F::Buffer>,
) -> Result<(), Wait> {
    let bytes = payload.bytes();
    let (mut first, mut ring_has_room) = (qps.open(Role::FIRST), None);
    if let Ok(first) = &mut first {
        let rail = &mut context.rails[first.rail()];
        ring_has_room = first.sender_mut().ring_has_room(rail, bytes);
    }
    let by_ring = ring_has_room == Some(true);
    let is_first = by_ring || bytes <= context.config.queues[0].message_bytes;
    let qp = if is_first { first? } else { qps.open(queue_for(context, bytes))? };
    if matches!(&payload, Payload::Buffer(Some(buffer), _) if buffer.rail() != qp.rail()) {
        return Err(Blocked::Completion.into());
    }
    qp.send_frame(&mut context.rails[qp.rail()], by_ring, contents, payload)?;
    context.counters.ring_fallbacks += u64::from(ring_has_room == Some(false));
    Ok(())
}

#[inline(never)]
fn grant_budget<F: Fabric, C: Client>(qps: &mut Qps<F>, context: &mut Context<F, C>) {
    let Ok(first) = qps.open(Role::FIRST) else { return };
    let messages_sent = context.messages_sent();
    let Context { config, coalescer, rails, .. } = context;
    let may_hold = coalescer.may_hold(messages_sent);
    let max_burst = if may_hold { config.coalescing_threshold.into() } else { u64::MAX };
    let rail = &mut rails[first.rail()];
    first.sender_mut().grant_budget(rail, config.queues[0].message_bytes, max_burst);
}
