//! An endpoint's puts, gets and atomics, straight between the application's buffers.
//!
//! An operation is cut into one stripe for each paired rail, and a stripe into requests that both
//! ports allow. Only a stripe's last request is signaled.

use super::*;

/// Below this much for each rail, another rail costs more than it carries.
const MIN_STRIPE_BYTES: usize = 32 << 10;
const STRIPE_ALIGNMENT_BYTES: usize = 4096;

/// An atomic's old value goes to the first 8 bytes of the local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put { bytes: usize },
    Get { bytes: usize },
    Atomic(Atomic),
}

impl Action {
    pub fn bytes(self) -> usize {
        if let Self::Put { bytes } | Self::Get { bytes } = self { bytes } else { size_of::<u64>() }
    }
}

#[derive_where(Clone)]
pub struct RmaOperation<F: Fabric> {
    pub action: Action,
    /// None for an atomic whose result is not wanted.
    pub memory: Option<F::Memory>,
    pub remote_address: u64,
    /// One for each port in the peer's modex entry.
    pub remote_keys: [u32; MAX_RAILS],
}

impl<F: Fabric> RmaOperation<F> {
    pub(super) fn remote(&self, port: usize) -> Remote {
        // Indexing a copy lets the operation stay in registers.
        let keys: [u32; MAX_RAILS] = array::from_fn(|port| self.remote_keys[port]);
        Remote { address: self.remote_address, key: keys[port % MAX_RAILS] }
    }
}

struct Unfinished<K> {
    cookie: K,
    stripes: usize,
    outcome: Outcome,
}

/// One rail's share of an operation. `range` shrinks as it is posted.
struct Stripe<F: Fabric> {
    key: u32,
    operation: RmaOperation<F>,
    range: Range<usize>,
}

#[derive_where(Default)]
pub struct Rma<F: Fabric, C: Client> {
    unfinished: Slab<Unfinished<C::Cookie>>,
    /// By rail.
    queued: [VecDeque<Stripe<F>>; MAX_RAILS],
    /// The software atomics whose replies have yet to come, oldest first.
    awaited: VecDeque<(QpId, Stripe<F>)>,
    /// The keys of stripes that have failed, and whose memory the device may still be using.
    abandoned: Vec<u32>,
}

impl<F: Fabric, C: Client> Rma<F, C> {
    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    /// Whether any operation has yet to finish on this queue pair.
    pub fn depends_on(&self, qp: &Qp<F>) -> bool {
        self.posted_on(qp).next().is_some() || !self.queued[qp.id().rail()].is_empty()
    }

    pub fn awaits_reply_on(&self, id: QpId) -> bool {
        self.awaited.iter().any(|(qp, _)| *qp == id)
    }

    /// The keys of the stripes that wait for a completion or a reply.
    fn posted_on(&self, qp: &Qp<F>) -> impl Iterator<Item = u32> {
        let key = |purpose| if let Purpose::Stripe(key) = purpose { Some(key) } else { None };
        let awaited = self.awaited.iter().filter(|(id, _)| *id == qp.id());
        qp.purposes().filter_map(key).chain(awaited.map(|(_, stripe)| stripe.key))
    }

    fn add(&mut self, cookie: C::Cookie, stripes: usize) -> u32 {
        self.unfinished.insert(Unfinished { cookie, stripes, outcome: Outcome::Done }) as u32
    }

    /// Shares an operation that is not empty among the routes that may carry it.
    pub fn queue(&mut self, routes: &[Route], operation: RmaOperation<F>, cookie: C::Cookie) {
        let bytes = operation.action.bytes();
        let stripes = (bytes / MIN_STRIPE_BYTES).clamp(1, routes.len());
        let stripe_bytes = bytes.div_ceil(stripes).next_multiple_of(STRIPE_ALIGNMENT_BYTES);
        let key = self.add(cookie, stripes);
        for (index, route) in routes[..stripes].iter().enumerate() {
            let range = index * stripe_bytes..bytes.min((index + 1) * stripe_bytes);
            self.queued[route.rail].push_back(Stripe { key, operation: operation.clone(), range });
        }
    }

    /// Posts all that waits for one of the routes.
    pub fn post(&mut self, btl: &mut Btl<F, C>, qps: &mut Qps<F>, on: (&Routes, usize)) -> Posted {
        let (routes, route) = (on.0, &on.0.all[on.1]);
        let (rail, queue) = (&mut btl.rails[route.rail], &mut self.queued[route.rail]);
        while let Some(Stripe { key, operation, range }) = queue.front_mut() {
            let qp = qps.open(Role::Rma { rail: route.rail as u8 })?;
            let (at, most_bytes) = (operation.remote(route.remote), qp.terms().max_request_bytes);
            let next = range.start..range.end.min(range.start + most_bytes as usize);
            // A write's completion may be only local, and with several rails the news of it can reach
            // the peer's CPU by another device before the data does.
            let write_needs_read = qp.terms().link.completes_locally() || routes.all.len() > 1;
            let (request, needs_read) = match operation.action {
                Action::Put { .. } if next.is_empty() => {
                    qp.post_read(rail, Purpose::Stripe(*key))?;
                    queue.pop_front();
                    continue;
                }
                Action::Atomic(atomic) if routes.software_atomics => {
                    // The window is what the two ends keep receives for.
                    (self.awaited.len() < ATOMIC_WINDOW).then_some(()).ok_or(Wait::Credit)?;
                    qp.send_control(rail, Control::Atomic(at, atomic), Purpose::None)?;
                    self.awaited.extend(queue.pop_front().map(|stripe| (qp.id(), stripe)));
                    continue;
                }
                Action::Put { .. } => (Operation::Write(at.plus(next.start)), write_needs_read),
                Action::Get { .. } => (Operation::Read(at.plus(next.start)), false),
                Action::Atomic(atomic) => (Operation::Atomic(at, atomic), false),
            };
            let is_last = next.end == range.end && !needs_read;
            let memory = operation.memory.as_ref();
            let source =
                memory.map_or(Source::Scratch(SINK), |it| Source::Memory(it, next.clone()));
            let purpose = if is_last { Purpose::Stripe(*key) } else { Purpose::None };
            qp.post_rma(rail, (request, source, purpose))?;
            btl.rma_bytes[route.rail] += next.len() as u64;
            range.start = next.end;
            queue.pop_front_if(|_| is_last);
        }
        Ok(())
    }

    /// Gives the first route the stripes of rails that have no route, none of which has begun.
    pub fn reroute(&mut self, routes: &Routes) {
        for rail in (0..MAX_RAILS).filter(|&rail| routes.on_rail(rail).is_none()) {
            let stripes = mem::take(&mut self.queued[rail]);
            self.queued[routes.all[0].rail].extend(stripes);
        }
    }

    pub fn take_reply(&mut self, btl: &mut Btl<F, C>, qp: &Qp<F>, old: Option<u64>) -> Result<()> {
        if self.awaited.front().is_none_or(|(id, _)| *id != qp.id()) {
            return Err(WireError::Bad("atomic reply").into());
        }
        // After a refusal, later replies would be taken for the wrong requests.
        if qp.fault().is_none() {
            let old = old.ok_or(Status::RemoteAccess)?;
            let (_, stripe) = self.awaited.pop_front().expect("there is one");
            stripe.operation.memory.inspect(|memory| memory.store(old));
            self.finish_stripe(btl, stripe.key);
        }
        Ok(())
    }

    pub fn finish_stripe(&mut self, btl: &mut Btl<F, C>, key: u32) {
        self.unfinished[key as usize].stripes -= 1;
        if self.unfinished[key as usize].stripes == 0 {
            let Unfinished { cookie, outcome, .. } = self.unfinished.remove(key as usize);
            btl.reports.push_back(Report::Rma(cookie, outcome));
        }
    }

    /// Gives up what was posted on a queue pair that is closing.
    pub fn abandon_posted(&mut self, btl: &mut Btl<F, C>, qp: &Qp<F>) {
        let mut keys: Vec<u32> = self.posted_on(qp).collect();
        let slots = btl.slots.in_flight().filter(|(id, _)| *id == qp.id());
        keys.extend(slots.filter_map(|(_, cookie)| Some(self.add(cookie.take()?, 1))));
        self.abandoned.extend(keys);
        self.awaited.retain(|(id, _)| *id != qp.id());
    }

    pub fn abandon_queued(&mut self) {
        self.abandoned.extend(mem::take(&mut self.queued).into_iter().flatten().map(|it| it.key));
    }

    /// Call it once every queue pair that was closing has stopped.
    pub fn report_abandoned(&mut self, btl: &mut Btl<F, C>) {
        for key in mem::take(&mut self.abandoned) {
            self.unfinished[key as usize].outcome = Outcome::Unreachable;
            self.finish_stripe(btl, key);
        }
    }
}
