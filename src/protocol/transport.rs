//! The entry points. Any thread may call any of them, from inside a callback too.
//!
//! There are three kinds of lock, always taken in this order: the helper thread's, the data path's,
//! and each endpoint's fast path. None is held across a call to the layer above, and only the first
//! across a verb that can block.

use std::hint::cold_path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use super::config::Config;
use super::counters::Counters;
use super::data_path::{Cursor, DataPath, Event, Frame, Readers};
use super::endpoint::{
    Client, Context, EndpointHandle, MAX_SLOTS, Message, Outcome, Report, RmaOperation,
};
use super::fabric::{Capabilities, Fabric};
use super::fault::{Fault, Loss};
use super::helper::Helper;
use super::ids::EndpointId;
use super::plan::Plan;
use super::qp::Payload;
use super::rail::{Pinned, SendBuffer};
use super::wire::coalesced::MAX_MESSAGE_BYTES;
use super::wire::frame::PAYLOAD_OFFSET;
use super::wire::modex::{ModexEntry, Name};
use super::wire::{Bytes, Parts, WireError};
use crate::lock::{Guard, Lock};

/// A poll that has found one event elsewhere looks at the rings once in this many.
const POLLS_PER_RING_VISIT: u64 = 64;

pub struct Transport<F: Fabric, C: Client> {
    data: Arc<Lock<DataPath<F, C>>>,
    helper: Lock<Helper<F, C>>,
    /// Changes with every poll and every event. A burst is the sends between two changes.
    epoch: AtomicU64,
    /// Whether a poll must take the lock again after its up-call, as when that has held a frame.
    has_more: AtomicBool,
    readers: Arc<Readers>,
    pinned: Arc<Pinned>,
    plan: Plan,
    modex_entry: ModexEntry,
    rails: Vec<Capabilities>,
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Sets up the first rail, so that a host that cannot work fails here. `token` is random.
    pub fn new(fabric: F, config: &Config, name: Name, token: u64) -> Result<Self, Fault> {
        let rails = fabric.rails().to_vec();
        let plan = Plan::fit(config, &rails)?;
        // Two devices' atomics are not atomic with each other, and not every peer may reach any one.
        let has_atomics = |it: &Capabilities| it.atomics && it.port.device == rails[0].port.device;
        let modex_entry = ModexEntry {
            token,
            software_atomics: config.software_atomics || !rails.iter().all(has_atomics),
            queue_bytes: config.queues.iter().map(|queue| queue.message_bytes as u32).collect(),
            ports: rails.iter().map(|rail| rail.port).collect(),
        };
        let data = DataPath::new(Context::new(
            &fabric,
            (&plan.config, plan.slots),
            name,
            modex_entry.clone(),
        ));
        let (readers, pinned) = (data.readers(), Arc::default());
        let data = Arc::new(Lock::new(data));
        let helper = Lock::new(Helper::new(fabric, &plan, &data, &pinned)?);
        let (epoch, has_more) = (AtomicU64::new(1), AtomicBool::new(false));
        Ok(Self { data, helper, epoch, has_more, readers, pinned, plan, modex_entry, rails })
    }

    /// What to publish.
    pub fn modex_entry(&self) -> &ModexEntry {
        &self.modex_entry
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn rails(&self) -> &[Capabilities] {
        &self.rails
    }

    /// Checks that a process can be reached. Connects nothing, and keeps the entry only in place of
    /// an older one. A lost peer gets another chance if it was released or has started again.
    pub fn add_endpoint(
        &self,
        name: Name,
        entry: &ModexEntry,
    ) -> Result<Arc<EndpointHandle<F>>, Fault> {
        self.data.lock().add_endpoint(name, entry)
    }

    /// This process, which reaches itself as it does any other.
    pub fn own_endpoint(&self) -> Arc<EndpointHandle<F>> {
        let mut data = self.data.lock();
        let name = data.context().name;
        data.handle_of(name)
    }

    /// From now on, losing the peer is no error. Accepted sends still go.
    pub fn release_endpoint(&self, id: EndpointId) {
        self.data.lock().with_endpoint(id, |endpoint, _| endpoint.release());
    }

    /// Fails a peer for sending a message that the layer above cannot take.
    pub fn reject(&self, id: EndpointId, error: WireError) {
        self.data.lock().with_endpoint(id, |it, context| it.fail(context, error.into(), 0));
    }

    /// Copies and sends a message unless it is too long or would have to wait, and says which. Here
    /// and below, `tag` is under 255.
    #[inline(always)]
    pub fn sendi(&self, to: &EndpointHandle<F>, tag: u8, parts: Parts<'_>) -> bool {
        if let Some(fast_path) = to.fast_path() {
            let mut fast_path = fast_path.lock();
            if let Some(frame) = &mut fast_path.held {
                if frame.push(tag, parts) {
                    drop(fast_path);
                    return true;
                }
            } else if fast_path.post(self.epoch(), tag, parts) {
                if fast_path.has_failed() {
                    cold_path();
                    drop(fast_path);
                    self.flush();
                    return true;
                }
                drop(fast_path);
                return true;
            }
        }
        cold_path();
        self.sendi_slowly(to, tag, parts[0], parts[1])
    }

    #[inline(never)]
    fn sendi_slowly(&self, to: &EndpointHandle<F>, tag: u8, header: &[u8], data: &[u8]) -> bool {
        let may_hold = header.len() + data.len() <= MAX_MESSAGE_BYTES;
        let burst =
            to.fast_path().filter(|_| may_hold).map_or(0, |fast_path| fast_path.lock().burst());
        let parts = [header, data];
        self.data.lock().with_endpoint(
            to.id(),
            #[inline(always)]
            |endpoint, context| {
                let is_taken = header.len() + data.len() <= context.config.max_message_bytes()
                    && endpoint.try_send(context, tag, Payload::Parts(parts), burst);
                if context.coalescer.has_holders() {
                    self.has_more.store(true, Relaxed);
                }
                is_taken
            },
        )
    }

    /// A registered buffer for a long message to be written into, which saves a copy, if it can
    /// probably go at once. It must be given to [`send`](Self::send) or [`free`](Self::free).
    pub fn alloc(&self, to: &EndpointHandle<F>, bytes: usize) -> Option<SendBuffer<F::Buffer>> {
        let mut data = (bytes > MAX_MESSAGE_BYTES).then(|| self.data.lock())?;
        data.with_endpoint(to.id(), |endpoint, context| endpoint.take_buffer(context, bytes))
    }

    pub fn free(&self, buffer: SendBuffer<F::Buffer>) {
        self.data.lock().with_rail(buffer.rail(), |rail| rail.free_lists().give(buffer));
    }

    /// Takes any message that the largest queue holds, whose bytes are in `buffer` if there is one. It is returned if it has
    /// gone and needs no callback, and otherwise comes back in an [`Event::Sent`].
    ///
    /// Here and below, `fetch` reads a peer's modex entry. It may block.
    pub fn send(
        &self,
        to: &EndpointHandle<F>,
        tag: u8,
        mut message: C::Message,
        mut buffer: Option<SendBuffer<F::Buffer>>,
        fetch: impl FnOnce(Name) -> Result<ModexEntry, Fault>,
    ) -> Option<C::Message> {
        let has_gone = match buffer {
            None => self.sendi(to, tag, [message.as_ref(), &[]]),
            Some(_) => self.data.lock().with_endpoint(to.id(), |endpoint, context| {
                let payload = Payload::Buffer(&mut buffer, message.as_ref().len());
                endpoint.try_send(context, tag, payload, 0)
            }),
        };
        if has_gone && !message.always_calls_back() {
            return Some(message);
        }
        if has_gone {
            self.data.lock().context().reports.push_back(Report::Sent(message, Outcome::Done));
            return None;
        }
        // A backlog that held send buffers could wait for itself.
        if let Some(mut buffer) = buffer {
            buffer.memory().read(PAYLOAD_OFFSET, message.as_mut());
            self.free(buffer);
        }
        self.resolve(to, fetch)
            .with_endpoint(to.id(), |it, context| it.queue(context, tag, message));
        None
    }

    /// Whether so much waits for a peer that later fragments should be held back.
    pub fn is_congested(&self, to: &EndpointHandle<F>) -> bool {
        self.data.lock().with_endpoint(to.id(), |endpoint, _| endpoint.is_congested())
    }

    /// Starts a put or a get if it can take the short path, and says whether it could.
    #[inline(always)]
    pub fn try_rma(
        &self,
        to: &EndpointHandle<F>,
        operation: &RmaOperation<F::Memory>,
        cookie: impl FnOnce() -> C::Cookie,
    ) -> bool {
        let Some(mut data) = self.data.try_lock() else { return false };
        match data.slots_for(to.id()) {
            Some((slots, target)) if slots.can_start(target, operation.action) => {
                if let Err(error) = slots.start(target, operation, cookie()) {
                    let id = target.id;
                    data.fail_qp(id, error.into());
                }
                drop(data);
                true
            }
            _ => false,
        }
    }

    /// Starts a put, a get or an atomic. Its cookie comes back in an [`Event::Rma`], exactly once.
    pub fn rma(
        &self,
        to: &EndpointHandle<F>,
        operation: RmaOperation<F::Memory>,
        cookie: C::Cookie,
        fetch: impl FnOnce(Name) -> Result<ModexEntry, Fault>,
    ) {
        let mut cookie = Some(cookie);
        self.try_rma(to, &operation, || cookie.take().expect("it is taken once"));
        if let Some(cookie) = cookie {
            let mut data = self.resolve(to, fetch);
            data.with_endpoint(to.id(), |it, context| it.start_rma(context, operation, cookie));
        }
    }

    /// Fails an operation that was never started. Its cookie comes back like any other.
    pub fn fail_rma(&self, cookie: C::Cookie) {
        self.data.lock().context().reports.push_back(Report::Rma(cookie, Outcome::Unreachable));
    }

    /// Takes the lock with the endpoint ready for work to be queued.
    fn resolve(
        &self,
        to: &EndpointHandle<F>,
        fetch: impl FnOnce(Name) -> Result<ModexEntry, Fault>,
    ) -> Guard<'_, DataPath<F, C>> {
        let mut data = self.data.lock();
        if !data.is_resolved(to.id()) {
            drop(data);
            let entry = fetch(to.name());
            data = self.data.lock();
            data.resolve(to.id(), entry);
        }
        data
    }

    /// Sends what was held, polls each source once, and calls `upcall` for each event, without the
    /// lock. Says how many there were. While another thread has the lock it does nothing.
    #[inline(always)]
    pub fn poll(&self, mut upcall: impl FnMut(Event<F, C>)) -> usize {
        let Some(mut data) = self.lock_for_poll() else { return 0 };
        data.poll_cqs();
        if data.queued_events() > 0 {
            return self.poll_queued(data, upcall);
        }
        let cursor = if data.context().slots.has_finished() {
            let slots = &mut data.context().slots;
            let (cookie, has_more) = (slots.take_finished(), slots.has_finished());
            drop(data);
            if has_more || self.epoch().is_multiple_of(POLLS_PER_RING_VISIT) {
                cold_path();
                self.has_more.store(true, Relaxed);
            }
            cookie.into_iter().for_each(|cookie| upcall(Event::Rma(cookie, Outcome::Done)));
            None
        } else {
            let mut cursor = data.visit_rings();
            let Some(frame) = data.next_record(&mut cursor) else { return 0 };
            drop(data);
            upcall(Event::Frame(frame));
            if !cursor.is_done() {
                self.has_more.store(true, Relaxed);
            }
            Some(cursor)
        };
        1 + self.poll_again(cursor, upcall)
    }

    /// A frame that has come alone by SEND goes up with no more ado.
    #[inline(never)]
    fn poll_queued<'a>(
        &'a self,
        mut data: Guard<'a, DataPath<F, C>>,
        mut upcall: impl FnMut(Event<F, C>),
    ) -> usize {
        let is_alone = data.queued_events() == 1 && !data.context().slots.has_finished();
        if is_alone
            && !self.epoch().is_multiple_of(POLLS_PER_RING_VISIT)
            && let Some(frame) = data.next_frame()
        {
            drop(data);
            upcall(Event::Frame(frame));
            return 1 + self.poll_again(None, upcall);
        }
        self.poll_on(data, None, upcall)
    }

    #[inline(always)]
    fn poll_again(&self, cursor: Option<Cursor>, upcall: impl FnMut(Event<F, C>)) -> usize {
        if !self.has_more.load(Relaxed) {
            return 0;
        }
        cold_path();
        self.lock_for_poll().map_or(0, |data| self.poll_on(data, cursor, upcall))
    }

    /// The general form: what is queued now, and then the rings from `cursor` on.
    #[inline(never)]
    fn poll_on<'a>(
        &'a self,
        mut data: Guard<'a, DataPath<F, C>>,
        cursor: Option<Cursor>,
        mut upcall: impl FnMut(Event<F, C>),
    ) -> usize {
        let mut cursor = cursor.unwrap_or_else(|| data.visit_rings());
        // Callbacks can queue events without end.
        let (mut events, most_queued) = (0, data.queued_events() + MAX_SLOTS);
        loop {
            let event = match (events < most_queued).then(|| data.next_queued()).flatten() {
                None if data.context().frames.is_empty() => {
                    data.next_record(&mut cursor).map(Event::Frame)
                }
                queued => queued,
            };
            let Some(event) = event else { return events };
            drop(data);
            upcall(event);
            events += 1;
            let Some(again) = self.lock_for_poll() else { return events };
            data = again;
        }
    }

    #[inline(always)]
    fn lock_for_poll(&self) -> Option<Guard<'_, DataPath<F, C>>> {
        let mut data = self.data.try_lock()?;
        self.epoch.store(self.epoch() + 1, Relaxed);
        self.has_more.store(false, Relaxed);
        data.resume_poll();
        Some(data)
    }

    /// Gives a frame back, in any order.
    #[inline(always)]
    pub fn release(&self, frame: Frame<F>) {
        self.readers.end(frame.loan);
    }

    /// Does the helper thread's work, and says when to call again at the latest. Call it once at the
    /// start, and whenever the fabric wakes the helper or has an event. `now` never goes back.
    pub fn serve(&self, now: Duration, may_have_events: bool) -> Option<Duration> {
        self.helper.lock().serve(now, may_have_events)
    }

    /// Starts to send what was accepted and to disconnect. Nothing is reported as a failure now. A
    /// peer is waited for as long as its device answers, so the caller must go on polling: that
    /// frees the buffers for which another closing process may be waiting.
    pub fn close(&self) {
        self.data.lock().close();
    }

    /// Whether every peer has everything, or is gone.
    pub fn is_closed(&self) -> bool {
        self.data.lock().context().connections == 0
    }

    /// What the user must be told of. The helper is woken for each.
    pub fn take_losses(&self) -> Vec<Loss> {
        std::mem::take(&mut self.data.lock().context().losses)
    }
}

/// For the summary, the stall report and tests.
impl<F: Fabric, C: Client> Transport<F, C> {
    pub fn counters(&self) -> Counters {
        let (pinned_bytes, peak) = (self.pinned.bytes() as u64, self.pinned.peak_bytes() as u64);
        Counters { pinned_bytes, peak_pinned_bytes: peak, ..self.data.lock().counters() }
    }

    /// The bytes that puts and gets have moved over a rail.
    pub fn rma_bytes(&self, rail: usize) -> u64 {
        let mut data = self.data.lock();
        data.context().slots.bytes(rail) + *data.context().rails[rail].rma_bytes()
    }

    pub fn has_unfinished_rma(&self) -> bool {
        self.data.lock().has_unfinished_rma()
    }

    /// Grows with every poll.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    /// One line for each endpoint in use and for each of its queue pairs, then one for each rail.
    pub fn describe(&self) -> Vec<String> {
        let mut data = self.data.lock();
        let mut lines = data.describe_endpoints();
        let rails = self.rails.iter().zip(&data.context().rails);
        lines.extend(rails.map(|(it, rail)| format!("{}: {}", it.name, rail.describe())));
        lines
    }

    /// Asks for a completion for every request in flight, after which every pool is whole again.
    #[inline(never)]
    pub fn flush(&self) {
        self.data.lock().flush();
    }

    /// What is not back where it started. Empty once all is flushed, completed and released.
    pub fn leftovers(&self) -> Vec<String> {
        self.data.lock().leftovers()
    }
}
