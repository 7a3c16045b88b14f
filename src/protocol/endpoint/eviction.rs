//! Closing a queue pair that has no fault: to make room for another, or to go back to its home route.
//!
//! A message says so first, and the peer then takes the close for no fault. A message queue pair
//! closes once that has arrived, and the replay log covers the peer's frames that are on their way.
//! Nothing can cover a device atomic, so an RMA queue pair is closed by the peer, when it is idle.

use super::*;

/// How long the message may wait behind a peer that has no buffer for it.
const PATIENCE: Duration = Duration::from_secs(10);
/// A route must have worked for this long to be used again, and each failback doubles that.
const FIRST_FAILBACK_WAIT: Duration = Duration::from_secs(10);
const MAX_FAILBACK_DOUBLINGS: u8 = 8;

impl<F: Fabric, C: Client> Endpoint<F, C> {
    /// A number that changes when the queue pair is used, and is 0 until a message has. `None` if it
    /// cannot be evicted.
    pub fn uses_of(&mut self, btl: &mut Btl<F, C>, id: QpId) -> Option<u64> {
        let may_drop_reply = btl.may_drop_reply(id);
        let qp = self.qps.in_role(id.role()).filter(|qp| qp.id() == id)?;
        let is_kept = qp.is_connecting() && !may_drop_reply;
        if is_kept || qp.eviction().is_some() || qp.has_said_disconnect() || qp.fault().is_some() {
            return None;
        }
        qp.take_back_budget(btl.rail(id));
        let (sent, first) = (qp.messages_sent(), qp.params().own_count);
        let in_slots = self.target.as_ref().filter(|it| it.id == id).map_or(0, |it| it.uses);
        Some(match id.is_rma() {
            true => 1 + self.rma.started() + in_slots,
            false => sent + u64::from(self.count_of(btl, id).wrapping_sub(first)),
        })
    }

    /// Starts to close a queue pair, and says whether it could.
    pub fn evict(&mut self, btl: &mut Btl<F, C>, id: QpId) -> bool {
        if self.uses_of(btl, id).is_none() {
            return false;
        }
        match self.qps.get(id).is_some_and(|qp| qp.is_connecting()) {
            true => self.close_qp(btl, id),
            false => self.set_eviction(btl, id, Eviction::Planned),
        }
        true
    }

    fn set_eviction(&mut self, btl: &mut Btl<F, C>, id: QpId, eviction: Eviction) {
        let now_ns = btl.host().now_ns();
        self.with_qp(btl, id, |qp, rail| qp.set_eviction(rail, eviction, now_ns));
        self.target.take_if(|target| target.id == id);
        self.schedule(btl);
    }

    pub(super) fn hear_eviction(&mut self, btl: &mut Btl<F, C>, id: QpId, count: u16) {
        let qp = self.qps.get(id).expect("it has just received");
        let has_announced = matches!(qp.eviction(), Some((Eviction::Announced(_), _)));
        if id.is_rma() && !has_announced {
            return self.set_eviction(btl, id, Eviction::Heard);
        }
        if !id.is_rma() {
            qp.collect(btl.rail(id), count);
        }
        self.interrupt(btl, id, Ending::Planned { has_arrived: false });
    }

    /// Takes the next step of each eviction.
    pub(super) fn continue_evicting(&mut self, btl: &mut Btl<F, C>) -> Posted {
        for id in self.qps.live_ids(|qp| qp.eviction().is_some() && qp.can_send()) {
            let Some((eviction, since_ns)) = self.qps.get(id).and_then(|qp| qp.eviction()) else {
                continue;
            };
            let is_idle = !id.is_rma() || self.is_idle(btl, id);
            let is_late = Duration::from_nanos(btl.host().now_ns() - since_ns) > PATIENCE;
            match eviction {
                Eviction::Planned if is_idle => self.announce_eviction(btl, id),
                Eviction::Heard if is_idle => {
                    self.interrupt(btl, id, Ending::Planned { has_arrived: false });
                }
                // The peer takes this for a break, and recovers.
                Eviction::Announced(_)
                    if is_late && !id.is_rma() && btl.config().recovery_timeout.is_some() =>
                {
                    self.interrupt(btl, id, Ending::Planned { has_arrived: false });
                }
                // The news that the peer has closed it may have been lost.
                Eviction::Announced(_) if is_late => {
                    self.set_eviction(btl, id, eviction);
                    self.keep_alive(btl, PATIENCE, Some(id));
                }
                _ => {}
            }
        }
        if self.qps.live().any(|qp| qp.eviction().is_some()) { Err(Wait::Tick) } else { Ok(()) }
    }

    fn announce_eviction(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        self.take_records(btl, id);
        let count = self.count_of(btl, id);
        self.set_eviction(btl, id, Eviction::Announced(count));
        self.qps.leave_role(id);
        self.with_qp(btl, id, |qp, _| {
            // With an empty log, nothing needs a successor.
            if qp.has_uncounted() {
                qp.queue(Pending::Read(Purpose::Count));
            }
            qp.queue_last(Control::Evict(count));
        });
    }

    /// The open queue pairs that are not on their home routes, each with that route's rail.
    pub(super) fn away(&self) -> impl Iterator<Item = (QpId, usize)> {
        let home = |id: QpId| Some((id, self.routes.as_ref()?.all.get(id.role().home())?.rail));
        let open = self.qps.iter().filter(|qp| qp.can_send()).map(Qp::id);
        open.filter_map(home).filter(|(id, home)| id.rail() != *home)
    }

    /// The route on `rail` has worked for `time`. If that is enough, its roles go back to it.
    pub fn fail_back(&mut self, btl: &mut Btl<F, C>, rail: usize, time: Duration) -> bool {
        if time < FIRST_FAILBACK_WAIT * (1 << self.failbacks) {
            return false;
        }
        self.failbacks = MAX_FAILBACK_DOUBLINGS.min(self.failbacks + 1);
        self.suspect(rail, false);
        for (id, _) in self.away().filter(|(_, home)| *home == rail).collect::<Vec<_>>() {
            if self.evict(btl, id) {
                btl.note_failback(rail);
            }
        }
        true
    }
}
