//! An endpoint's puts, gets and atomics, straight between the application's buffers.
//!
//! An operation is cut into one stripe for each route, and a stripe into requests that both ports
//! allow. Only a stripe's last request is signaled.
//!
//! After a break, each unfinished stripe starts again from its first byte. An atomic must not run
//! twice. A software one has a number, by which its target knows it. A device's is posted behind a
//! write of its number, and is posted again only if that has not arrived.

use super::*;

/// Below this much for each rail, another rail costs more than it carries.
const MIN_STRIPE_BYTES: usize = 32 << 10;
const STRIPE_ALIGNMENT_BYTES: usize = 4096;
/// A device atomic waits while this many stripes are in flight, so that a byte can number them.
const MAX_BEFORE_AN_ATOMIC: usize = 100;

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

/// One route's share of an operation.
struct Stripe<F: Fabric> {
    key: u32,
    operation: RmaOperation<F>,
    range: Range<usize>,
    posted_bytes: usize,
    /// An atomic has one of these, once the peer may have heard of it. A software one keeps it.
    software_number: Option<u16>,
    device_number: Option<u8>,
}

/// The stripes of one role, oldest first.
#[derive_where(Default)]
struct Stripes<F: Fabric> {
    queued: VecDeque<Stripe<F>>,
    posted: VecDeque<Stripe<F>>,
    /// The software atomics whose replies have yet to come.
    awaited: VecDeque<Stripe<F>>,
    device_atomics: u8,
}

impl<F: Fabric> Stripes<F> {
    fn take_all(&mut self) -> impl Iterator<Item = Stripe<F>> + use<F> {
        let Self { queued, posted, awaited, .. } = mem::take(self);
        posted.into_iter().chain(awaited).chain(queued)
    }
}

#[derive_where(Default)]
pub struct Rma<F: Fabric, C: Client> {
    unfinished: Slab<Unfinished<C::Cookie>>,
    /// By route.
    stripes: [Stripes<F>; MAX_RAILS],
    /// The keys of stripes that have failed, and whose memory the device may still be using.
    abandoned: Vec<u32>,
    started: u64,
    software_atomics: u16,
    /// The peer's last software atomics, each with its number and its reply.
    served: VecDeque<(u16, Option<u64>)>,
}

impl<F: Fabric, C: Client> Rma<F, C> {
    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    pub fn started(&self) -> u64 {
        self.started
    }

    /// A peer that has started again numbers its atomics from 0.
    pub fn forget_served(&mut self) {
        self.served.clear();
    }

    fn of(&self, role: Role) -> Option<&Stripes<F>> {
        matches!(role, Role::Rma { .. }).then(|| &self.stripes[role.home()])
    }

    pub fn has_work_in(&self, role: Role) -> bool {
        self.of(role).is_some_and(|it| it.queued.len() + it.posted.len() + it.awaited.len() > 0)
    }

    pub fn awaits_reply_in(&self, role: Role) -> bool {
        self.of(role).is_some_and(|it| !it.awaited.is_empty())
    }

    /// Shares an operation that is not empty among the routes that may carry it.
    pub fn queue(&mut self, routes: Range<usize>, operation: RmaOperation<F>, cookie: C::Cookie) {
        let bytes = operation.action.bytes();
        let stripes = (bytes / MIN_STRIPE_BYTES).clamp(1, routes.len());
        let stripe_bytes = bytes.div_ceil(stripes).next_multiple_of(STRIPE_ALIGNMENT_BYTES);
        let key =
            self.unfinished.insert(Unfinished { cookie, stripes, outcome: Outcome::Done }) as u32;
        self.started += 1;
        for (index, route) in routes.take(stripes).enumerate() {
            let (operation, range) =
                (operation.clone(), index * stripe_bytes..bytes.min((index + 1) * stripe_bytes));
            self.stripes[route].queued.push_back(Stripe {
                key,
                operation,
                range,
                posted_bytes: 0,
                software_number: None,
                device_number: None,
            });
        }
    }

    /// Posts all that waits in the role whose home is one of the routes.
    pub fn post(
        &mut self,
        btl: &mut Btl<F, C>,
        qps: &mut Qps<F>,
        (routes, home): (&Routes, usize),
    ) -> Posted {
        let Stripes { queued, posted, awaited, device_atomics } = &mut self.stripes[home];
        while let Some(Stripe {
            operation,
            range,
            posted_bytes,
            software_number,
            device_number,
            ..
        }) = queued.front_mut()
        {
            let qp = qps.open(Role::Rma { route: home as u8 })?;
            let (id, has_atomics) = (qp.id(), btl.has_atomics(qp.id().rail()));
            let rail = btl.rail(id);
            let Some(route) = routes.on_rail(id.rail()) else {
                qp.fail(rail, Fault::NoRoute);
                return Err(Wait::Completion);
            };
            let (at, start) = (operation.remote(route.remote), range.start + *posted_bytes);
            let next = start..range.end.min(start + qp.params().max_request_bytes as usize);
            // A write's completion may be only local, and with several rails the news of it can reach
            // the peer's CPU by another device before the data does.
            let write_needs_read = qp.params().link.completes_locally() || routes.all.len() > 1;
            let (request, needs_read) = match operation.action {
                Action::Put { .. } if next.is_empty() => {
                    qp.post_read(rail, Purpose::Stripe)?;
                    posted.extend(queued.pop_front());
                    continue;
                }
                Action::Put { .. } => (Operation::Write(at.plus(next.start)), write_needs_read),
                Action::Get { .. } => (Operation::Read(at.plus(next.start)), false),
                Action::Atomic(atomic) if routes.software_atomics => {
                    // The window is what the two ends keep receives and replies for.
                    (awaited.len() < ATOMIC_WINDOW).then_some(()).ok_or(Wait::Credit)?;
                    let number = *software_number.get_or_insert_with(|| {
                        self.software_atomics = self.software_atomics.wrapping_add(1);
                        self.software_atomics
                    });
                    qp.send_control(rail, Control::Atomic(at, atomic, number), Purpose::None)?;
                    awaited.push_back(queued.pop_front().expect("it is the first"));
                    btl.note_software_atomic();
                    continue;
                }
                Action::Atomic(_) if !has_atomics => {
                    qp.fail(rail, Fault::NoAtomicRoute);
                    return Err(Wait::Completion);
                }
                Action::Atomic(_) if device_number.is_none() => {
                    (posted.len() < MAX_BEFORE_AN_ATOMIC).then_some(()).ok_or(Wait::Completion)?;
                    qp.post_atomic_number(rail, device_atomics.wrapping_add(1))?;
                    *device_atomics = device_atomics.wrapping_add(1);
                    *device_number = Some(*device_atomics);
                    continue;
                }
                Action::Atomic(atomic) => (Operation::Atomic(at, atomic), false),
            };
            let is_last = next.end == range.end && !needs_read;
            let source = operation
                .memory
                .as_ref()
                .map_or(Source::Scratch, |it| Source::Memory(it, next.clone()));
            qp.post_rma(
                rail,
                (request, source, if is_last { Purpose::Stripe } else { Purpose::None }),
            )?;
            btl.add_rma_bytes(id, next.len());
            *posted_bytes += next.len();
            posted.extend(queued.pop_front_if(|_| is_last));
        }
        Ok(())
    }

    /// Gives the first route the stripes of those that a new modex entry lacks, none of which has begun.
    pub fn reroute(&mut self, routes: &Routes) {
        for home in routes.all.len()..MAX_RAILS {
            let stripes = self.stripes[home].take_all();
            self.stripes[0].queued.extend(stripes);
        }
    }

    pub fn take_reply(&mut self, btl: &mut Btl<F, C>, qp: &Qp<F>, old: Option<u64>) -> Result<()> {
        let awaited = &mut self.stripes[qp.id().role().home()].awaited;
        // After a refusal, later replies would be taken for the wrong requests.
        if qp.fault().is_none() {
            awaited.front().ok_or(WireError::Bad("atomic reply"))?;
            let old = old.ok_or(Status::RemoteAccess)?;
            let stripe = awaited.pop_front().expect("there is one");
            stripe.operation.memory.inspect(|memory| memory.store(old));
            self.finish(btl, stripe.key);
        }
        Ok(())
    }

    /// The reply to the peer's software atomic, which runs unless it has before.
    pub fn serve(&mut self, number: u16, run: impl FnOnce() -> Option<u64>) -> Option<u64> {
        if let Some(&(_, reply)) = self.served.iter().find(|(other, _)| *other == number) {
            return reply;
        }
        self.served.truncate(ATOMIC_WINDOW - 1);
        self.served.push_front((number, run()));
        self.served[0].1
    }

    pub fn finish_stripe(&mut self, btl: &mut Btl<F, C>, role: Role) {
        let stripe =
            self.stripes[role.home()].posted.pop_front().expect("a completion has its stripe");
        self.finish(btl, stripe.key);
    }

    fn finish(&mut self, btl: &mut Btl<F, C>, key: u32) {
        self.unfinished[key as usize].stripes -= 1;
        if self.unfinished[key as usize].stripes == 0 {
            let Unfinished { cookie, outcome, .. } = self.unfinished.remove(key as usize);
            btl.report(Report::Rma(cookie, outcome));
        }
    }

    /// Takes over what a queue pair that is closing has in slots.
    pub fn take_slots(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        let home = id.role().home();
        for (cookie, operation) in btl.slots().take_all(id) {
            self.queue(home..home + 1, operation, cookie);
            let Stripes { queued, posted, .. } = &mut self.stripes[home];
            posted.extend(queued.pop_back());
        }
    }

    /// Queues again what a role's last queue pair left unfinished. `arrived` is the number of the last
    /// device atomic that the peer has heard of.
    pub fn resume(&mut self, home: usize, arrived: u8) -> Result<()> {
        let stripes = &mut self.stripes[home];
        let may_have_run = |number| arrived.wrapping_sub(number).cast_signed() >= 0;
        if stripes.posted.iter().filter_map(|it| it.device_number).any(may_have_run) {
            return Err(Fault::AtomicInDoubt);
        }
        let queued = stripes
            .take_all()
            .map(|it| Stripe { posted_bytes: 0, device_number: None, ..it })
            .collect();
        *stripes = Stripes { queued, device_atomics: arrived, ..Stripes::default() };
        Ok(())
    }

    /// Every RMA queue pair must have been closed.
    pub fn abandon(&mut self) {
        self.abandoned.extend(self.stripes.iter_mut().flat_map(Stripes::take_all).map(|it| it.key));
    }

    /// Call it once every queue pair that was closing has stopped.
    pub fn report_abandoned(&mut self, btl: &mut Btl<F, C>) {
        for key in mem::take(&mut self.abandoned) {
            self.unfinished[key as usize].outcome = Outcome::Unreachable;
            self.finish(btl, key);
        }
    }
}
