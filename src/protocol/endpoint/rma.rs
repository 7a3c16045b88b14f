//! An endpoint's puts, gets and atomics, straight between the application's buffers.
//!
//! An operation is cut into one stripe for each paired rail, and a stripe into requests that both
//! ports allow. Only a stripe's last request is signaled.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use super::context::{Client, Context, Outcome, Report};
use super::qps::{Qps, Wait};
use super::routes::{Route, Routes};
use crate::protocol::fabric::{Atomic, Fabric, MAX_RAILS, Memory, Operation, Remote};
use crate::protocol::fault::{Fault, Status};
use crate::protocol::ids::QpId;
use crate::protocol::qp::{ATOMIC_WINDOW, Blocked, Purpose, Qp, Role};
use crate::protocol::wire::WireError;
use crate::protocol::wire::frame::Control;

/// Below this much for each rail, another rail costs more than it carries.
const MIN_STRIPE_BYTES: usize = 32 << 10;
const STRIPE_ALIGNMENT_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put {
        bytes: usize,
    },
    Get {
        bytes: usize,
    },
    /// The old value goes to the first 8 bytes of the local memory.
    Atomic(Atomic),
}

impl Action {
    pub fn bytes(self) -> usize {
        match self {
            Self::Put { bytes } | Self::Get { bytes } => bytes,
            Self::Atomic(_) => size_of::<u64>(),
        }
    }
}

#[derive(Clone)]
pub struct RmaOperation<M> {
    pub action: Action,
    /// None for an atomic whose result is not wanted.
    pub memory: Option<M>,
    pub remote_address: u64,
    /// One for each port in the peer's modex entry.
    pub remote_keys: [u32; MAX_RAILS],
}

impl<M> RmaOperation<M> {
    #[inline(always)]
    fn remote(&self, route: &Route) -> Remote {
        Remote { address: self.remote_address, key: self.remote_keys[route.remote] }
    }
}

struct Unfinished<K> {
    cookie: K,
    stripes: u8,
    outcome: Outcome,
}

/// One rail's share of an operation. `range` shrinks as it is posted.
struct Stripe<M> {
    key: u32,
    operation: RmaOperation<M>,
    range: Range<usize>,
}

/// A software atomic whose reply has yet to come.
struct Awaited<M> {
    qp: QpId,
    key: u32,
    result: Option<M>,
}

pub struct Rma<F: Fabric, C: Client> {
    unfinished: Slab<Unfinished<C::Cookie>>,
    /// By rail, once anything has had to wait.
    queued: Vec<VecDeque<Stripe<F::Memory>>>,
    queued_stripes: usize,
    /// Oldest first.
    awaited: VecDeque<Awaited<F::Memory>>,
    /// The keys of stripes that have failed, and whose memory the device may still be using.
    abandoned: Vec<u32>,
}

impl<F: Fabric, C: Client> Rma<F, C> {
    pub fn new() -> Self {
        Self {
            unfinished: Slab::new(),
            queued: Vec::new(),
            queued_stripes: 0,
            awaited: VecDeque::new(),
            abandoned: Vec::new(),
        }
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished.len()
    }

    /// Whether any operation has yet to finish on this queue pair.
    pub fn depends_on(&self, qp: &Qp<F>) -> bool {
        self.awaits_reply_on(qp.id())
            || stripe_keys(qp).next().is_some()
            || self.queued.get(qp.rail()).is_some_and(|queue| !queue.is_empty())
    }

    pub fn awaits_reply_on(&self, id: QpId) -> bool {
        self.awaited.iter().any(|it| it.qp == id)
    }

    /// Shares an operation that is not empty among the routes that may carry it.
    pub fn queue(
        &mut self,
        routes: &[Route],
        operation: RmaOperation<F::Memory>,
        cookie: C::Cookie,
    ) {
        let bytes = operation.action.bytes();
        let stripes = (bytes / MIN_STRIPE_BYTES).clamp(1, routes.len());
        let stripe_bytes = bytes.div_ceil(stripes).next_multiple_of(STRIPE_ALIGNMENT_BYTES);
        let unfinished = Unfinished { cookie, stripes: stripes as u8, outcome: Outcome::Done };
        let key = self.unfinished.insert(unfinished) as u32;
        self.queued.resize_with(MAX_RAILS, VecDeque::new);
        for (index, route) in routes[..stripes].iter().enumerate() {
            let range = index * stripe_bytes..bytes.min((index + 1) * stripe_bytes);
            self.queued[route.rail].push_back(Stripe { key, operation: operation.clone(), range });
        }
        self.queued_stripes += stripes;
    }

    pub fn has_queued(&self) -> bool {
        self.queued_stripes > 0
    }

    /// Posts all that waits for one route.
    pub fn post_queued(
        &mut self,
        (qps, routes): (&mut Qps<F>, &Routes),
        context: &mut Context<F, C>,
        route: &Route,
    ) -> Result<(), Wait> {
        let rail = &mut context.rails[route.rail];
        // A write's completion may be only local, and with several rails the news of it can reach
        // the peer's CPU by another device before the data does.
        let write_needs_read = rail.link().completes_locally() || routes.all().len() > 1;
        while let Some(Stripe { key, operation, range }) = self.queued[route.rail].front_mut() {
            let qp = qps.open(Role::Rma { rail: route.rail as u8 })?;
            let (at, last) = (operation.remote(route), Purpose::Stripe(*key));
            let next = range.start..range.end.min(range.start + qp.max_request_bytes());
            let request = match operation.action {
                Action::Put { .. } => Operation::Write(at.plus(next.start)),
                Action::Get { .. } => Operation::Read(at.plus(next.start)),
                Action::Atomic(atomic) => Operation::Atomic(at, atomic),
            };
            match request {
                _ if next.is_empty() => qp.sender_mut().post_read(rail, last)?,
                Operation::Atomic(at, atomic) if routes.has_software_atomics() => {
                    // The window is what the two ends keep receives for.
                    if self.awaited.len() == ATOMIC_WINDOW {
                        return Err(Blocked::Credit.into());
                    }
                    let control = Control::Atomic(at, atomic);
                    qp.sender_mut().send_control(rail, Purpose::None, control)?;
                    let result = operation.memory.take();
                    self.awaited.push_back(Awaited { qp: qp.id(), key: *key, result });
                }
                _ => {
                    let needs_read = write_needs_read && matches!(request, Operation::Write(_));
                    let is_last = next.end == range.end && !needs_read;
                    let (memory, purpose) =
                        (operation.memory.as_ref(), if is_last { last } else { Purpose::None });
                    qp.sender_mut().post_rma(rail, request, memory, next.clone(), purpose)?;
                    *rail.rma_bytes() += next.len() as u64;
                    range.start = next.end;
                    if !is_last {
                        continue;
                    }
                }
            }
            self.queued[route.rail].pop_front();
            self.queued_stripes -= 1;
        }
        Ok(())
    }

    /// Gives the first route the stripes of rails that have no route, none of which has begun.
    pub fn reroute(&mut self, routes: &Routes) {
        for rail in (0..self.queued.len()).filter(|&rail| routes.on_rail(rail).is_none()) {
            let stripes = std::mem::take(&mut self.queued[rail]);
            self.queued[routes.all()[0].rail].extend(stripes);
        }
    }

    pub fn finish_atomic(
        &mut self,
        context: &mut Context<F, C>,
        qp: &Qp<F>,
        old: Option<u64>,
    ) -> Result<(), Fault> {
        if self.awaited.front().is_none_or(|it| it.qp != qp.id()) {
            return Err(WireError::Bad("atomic reply").into());
        }
        // After a refusal, later replies would be taken for the wrong requests.
        if qp.sender().fault().is_none() {
            let old = old.ok_or(Status::RemoteAccess)?;
            let Awaited { key, result, .. } = self.awaited.pop_front().expect("there is one");
            result.inspect(|memory| memory.store(old));
            self.finish_stripe(context, key, Outcome::Done);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn finish_stripe(&mut self, context: &mut Context<F, C>, key: u32, outcome: Outcome) {
        let unfinished = &mut self.unfinished[key as usize];
        if outcome != Outcome::Done {
            unfinished.outcome = outcome;
        }
        unfinished.stripes -= 1;
        if unfinished.stripes == 0 {
            let Unfinished { cookie, outcome, .. } = self.unfinished.remove(key as usize);
            context.reports.push_back(Report::Rma(cookie, outcome));
        }
    }

    /// Gives up what was posted on a queue pair that is closing.
    pub fn abandon_posted(&mut self, qp: &Qp<F>, from_slots: Vec<C::Cookie>) {
        for cookie in from_slots {
            let unfinished = Unfinished { cookie, stripes: 1, outcome: Outcome::Done };
            self.abandoned.push(self.unfinished.insert(unfinished) as u32);
        }
        self.abandoned.extend(stripe_keys(qp));
        self.abandoned.extend(self.awaited.iter().filter(|it| it.qp == qp.id()).map(|it| it.key));
        self.awaited.retain(|it| it.qp != qp.id());
    }

    pub fn abandon_queued(&mut self) {
        self.abandoned.extend(self.queued.drain(..).flatten().map(|stripe| stripe.key));
        self.queued_stripes = 0;
    }

    /// Call it once every queue pair that was closing has stopped.
    pub fn report_abandoned(&mut self, context: &mut Context<F, C>) {
        for key in std::mem::take(&mut self.abandoned) {
            self.finish_stripe(context, key, Outcome::Unreachable);
        }
    }
}

fn stripe_keys<F: Fabric>(qp: &Qp<F>) -> impl Iterator<Item = u32> {
    qp.sender().queue().purposes().filter_map(|purpose| match purpose {
        Purpose::Stripe(key) => Some(key),
        _ => None,
    })
}
