//! How an endpoint outlives a queue pair.
//!
//! One that ends gets a successor in the same role, on any route. Each end stops its own before it
//! requests or accepts the successor, so that handshake is the fence: after it nothing of the old
//! one can land. It also states each end's count, which says where to go on. Nothing is sent again
//! before it, and no timeout stands in for it.

use super::*;

/// A path can take a handshake and nothing else, as when it drops large packets. So a role is given
/// up once this many queue pairs in a row, for each route, have broken without ever working.
const MAX_FRUITLESS: usize = 12;
/// One that meets with silence has taken long, and counts as this many.
const SILENT_WEIGHT: usize = 4;

/// What a role's queue pairs have left for the next.
#[derive(Default)]
pub(super) struct Predecessor {
    role: Role,
    rail: usize,
    count: u16,
    ends: u32,
    fruitless: usize,
    /// What broke the last one, and when.
    outage: Option<(Fault, u64)>,
    /// Whether the peer may lack frames. They are in `uncounted` once the queue pair has stopped.
    has_frames: bool,
    uncounted: Option<Uncounted>,
    /// Whether the peer's device has them all, so that only its count is missing.
    is_placed: bool,
}

impl Predecessor {
    fn is_in_doubt(&self) -> bool {
        self.outage.is_some() || (self.has_frames && !self.is_placed)
    }
}

/// How a queue pair has come to its end.
pub(super) enum Ending {
    Broken(Fault),
    /// One end has asked for it. With whether this end's last message is known to have arrived.
    Planned {
        has_arrived: bool,
    },
}

impl<F: Fabric, C: Client> Endpoint<F, C> {
    fn predecessor(&self, role: Role) -> Option<&Predecessor> {
        self.predecessors.iter().find(|it| it.role == role)
    }

    fn predecessor_mut(&mut self, role: Role) -> &mut Predecessor {
        let index = self.predecessors.iter().position(|it| it.role == role).unwrap_or_else(|| {
            self.predecessors.reserve_exact(1);
            self.predecessors.push(Predecessor { role, ..Predecessor::default() });
            self.predecessors.len() - 1
        });
        &mut self.predecessors[index]
    }

    /// What the handshake of a new queue pair must state: the count, and whether the last one broke.
    pub fn history(&self, role: Role) -> (u16, bool) {
        self.predecessor(role).map_or((0, false), |it| (it.count, it.outage.is_some()))
    }

    pub(super) fn want_of(&self, role: Role) -> Want {
        let last = self.predecessor(role);
        let is_recovery = last.is_some_and(|it| it.outage.is_some());
        Want { role, predecessors: last.map_or(0, |it| it.ends), is_recovery }
    }

    /// Whether a queue pair has ended in a way that may have cost either end something.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.predecessors.iter().any(Predecessor::is_in_doubt)
    }

    pub(super) fn may_have_lost_frames(&self) -> bool {
        self.predecessors.iter().any(|it| it.has_frames && !it.is_placed)
    }

    /// One for messages that has yet to get a successor.
    pub(super) fn role_on_a_lost_rail(&self, btl: &Btl<F, C>) -> Option<Role> {
        let broken = self.predecessors.iter().filter(|it| it.outage.is_some());
        let mut roles = broken.filter(|it| btl.check_not_lost(it.rail).is_err()).map(|it| it.role);
        roles.find(|role| matches!(role, Role::Messages { .. }) && self.wanted.contains(role))
    }

    pub(super) fn has_inherited_frames(&self, role: Role) -> bool {
        self.predecessor(role).is_some_and(|it| it.has_frames)
    }

    /// Whether all that a successor could bring is the count of frames that are known to be placed.
    pub(super) fn lacks_only_count(&self, role: Role) -> bool {
        self.predecessor(role).is_some_and(|it| it.is_placed)
    }

    /// Whether a broken queue pair may have a successor.
    pub(super) fn can_recover(&mut self, btl: &Btl<F, C>, id: QpId, fault: &Fault) -> bool {
        let has_worked = self.qps.get(id).is_some_and(|qp| qp.has_worked());
        let is_usable = |rail: usize| btl.check_not_lost(rail).is_ok();
        let routes = match &self.routes {
            Some(routes) => routes.all.iter().filter(|route| is_usable(route.rail)).count(),
            None => (0..btl.modex_entry().ports.len()).filter(|&rail| is_usable(rail)).count(),
        };
        let last = self.predecessor_mut(id.role());
        let is_silence =
            matches!(fault, Fault::Silent | Fault::Completion(Status::RetriesExceeded));
        let weight = if is_silence { SILENT_WEIGHT } else { 1 };
        last.fruitless = if has_worked { 0 } else { last.fruitless + weight };
        // Closing has waited for a silent peer as long as it may, unless only its port is.
        let is_late = btl.is_closing() && *fault == Fault::Silent && routes == 1;
        let has_time = btl.config().recovery_timeout.is_some() && !is_late;
        fault.is_recoverable() && has_time && last.fruitless < MAX_FRUITLESS * routes
    }

    /// Closes an open queue pair, and asks for a successor if anything depends on one.
    pub(super) fn interrupt(&mut self, btl: &mut Btl<F, C>, id: QpId, ending: Ending) {
        self.qps.take_back_budgets(btl.rails());
        let Some(qp) = self.qps.get_live(id) else { return };
        let (has_frames, eviction) = (qp.has_uncounted(), qp.eviction());
        self.close_qp(btl, id);
        if self.is_own_passive_end(btl, id) || self.health != Health::Alive {
            return;
        }
        // The peer cannot tell that frames which it sent since then have been taken.
        let owes_count = matches!(eviction, Some((Eviction::Announced(count), _)) if !id.is_rma() && count != self.count_of(btl, id));
        // A disconnect message leaves only once every queue's frames have arrived.
        let has_arrived = matches!(ending, Ending::Planned { has_arrived: true });
        let is_placed = self.has_said_disconnect || (has_arrived && !owes_count);
        let (role, now_ns) = (id.role(), btl.host().now_ns());
        let last = self.predecessor_mut(role);
        (last.rail, last.has_frames, last.ends) = (id.rail(), has_frames, last.ends + 1);
        last.is_placed = is_placed;
        last.outage = if let Ending::Broken(fault) = ending { Some((fault, now_ns)) } else { None };
        let is_broken = last.outage.is_some();
        // After a disconnect message no successor may come, and another queue may have frames to replay.
        self.stream.set_interrupted(role, has_frames && !(is_placed && btl.is_closing()));
        if is_broken || has_frames || owes_count || self.rma.has_work_in(role) {
            self.want(btl, role);
        }
        self.report_recovery(btl);
        self.forget_routes_if_unused(btl);
        self.schedule(btl);
    }

    /// The port is down, which says more than what its queue pairs have made of that.
    pub fn blame_port(&mut self, rail: usize) {
        let on_it = self.predecessors.iter_mut().filter(|it| it.rail == rail);
        on_it.filter_map(|it| it.outage.as_mut()).for_each(|(fault, _)| *fault = Fault::PortDown);
    }

    /// Has the layer above supply the modex entry, or say that the peer is dead.
    pub fn report_recovery(&mut self, btl: &mut Btl<F, C>) {
        let is_due = !self.wanted.is_empty() && (self.is_in_doubt() || self.routes.is_none());
        if is_due && !mem::replace(&mut self.is_reported, true) {
            btl.report(Report::Recovering(self.id, self.name));
        }
    }

    /// Takes the answer to that report.
    pub fn hear_of_peer(
        &mut self,
        btl: &mut Btl<F, C>,
        entry: Option<Result<ModexEntry>>,
        is_dead: bool,
    ) {
        self.is_reported = false;
        let fault = match entry.filter(|_| !self.is_resolved && !is_dead) {
            _ if self.wanted.is_empty() => None,
            Some(entry) => entry.and_then(|entry| self.read_entry(btl, &entry)).err(),
            None => is_dead.then_some(Fault::NotListening),
        };
        if let Some(fault) = fault {
            self.wanted
                .clone()
                .into_iter()
                .for_each(|role| self.on_unreachable(btl, role, fault.clone()));
        }
    }

    /// No connection can be made in this role.
    pub fn on_unreachable(&mut self, btl: &mut Btl<F, C>, role: Role, fault: Fault) {
        if !self.wanted.contains(&role) {
            return;
        }
        let (has_work, now_ns) = (self.has_work(btl), btl.host().now_ns());
        match self.predecessor(role) {
            Some(&Predecessor { rail, outage: Some((ref cause, since_ns)), .. }) => {
                let recovery = Some((Duration::from_nanos(now_ns - since_ns), fault));
                self.lose(btl, (cause.clone(), rail), has_work, recovery);
            }
            // A peer that was evicted may since have finalized.
            Some(last) if !last.is_in_doubt() && !has_work => {
                if last.has_frames && !btl.is_closing() {
                    btl.note_loss(self.name, fault);
                }
                self.stop_wanting(btl, role);
                self.forget_routes_if_unused(btl);
                self.schedule(btl);
            }
            _ => {
                let home = self.routes.as_ref().and_then(|routes| routes.all.get(role.home()));
                self.fail(btl, fault, home.map_or(0, |route| route.rail));
            }
        }
    }

    /// The count of a queue pair, wherever that is.
    pub(super) fn count_of(&mut self, btl: &mut Btl<F, C>, id: QpId) -> u16 {
        let own = self.qps.get(id).expect("it is not destroyed").count().as_ref();
        own.or_else(|| btl.rings().count_of(id)).expect("a ring has it").last(id.role())
    }

    /// Keeps what a successor needs of a queue pair that has stopped.
    pub(super) fn inherit(&mut self, btl: &mut Btl<F, C>, id: QpId, was_open: bool) {
        let (count, is_passive) = (self.count_of(btl, id), self.is_own_passive_end(btl, id));
        let qp = self.qps.get(id).expect("it is not destroyed");
        let uncounted = qp.take_uncounted(btl.rail(id));
        if self.incarnation != Some(qp.params().incarnation) {
            return;
        }
        let has_received = is_passive || self.name != btl.name();
        let last = self.predecessor_mut(id.role());
        if has_received {
            last.count = count;
        }
        if was_open && last.has_frames && !is_passive {
            last.uncounted.get_or_insert(uncounted);
        }
    }

    /// Goes on where the peer's count says, on a queue pair that has just opened.
    pub(super) fn resume(&mut self, btl: &mut Btl<F, C>, id: QpId) -> Result<()> {
        let (role, qp) = (id.role(), self.qps.get(id).expect("it has just opened"));
        let count = qp.params().peer_count;
        if let Role::Rma { route } = role {
            self.rma.resume(route.into(), count as u8)?;
        }
        let Some(last) = self.predecessors.iter_mut().find(|it| it.role == role) else {
            return Ok(());
        };
        let mut missing = Vec::new();
        if let Some(Uncounted { first, mut frames }) = last.uncounted.take() {
            let taken = usize::from(count.wrapping_sub(first));
            (taken <= frames.len()).then_some(()).ok_or(WireError::Bad("count"))?;
            last.fruitless = if taken > 0 { 0 } else { last.fruitless };
            missing = frames.split_off(taken);
        }
        if let Some((fault, since_ns)) = last.outage.take() {
            btl.counters().reconnects += 1;
            btl.counters().failovers += u64::from(id.rail() != last.rail);
            // The peer may have closed it on purpose, with no chance to say so.
            if !fault.is_disconnection() || qp.params().is_peers_recovery {
                btl.note_reconnect((last.rail, id.rail()), fault, since_ns);
            }
            // With nothing to send again, nothing else would show that it works.
            if missing.is_empty() && !self.rma.has_work_in(role) {
                qp.queue(Pending::Read(Purpose::Count));
            }
        }
        (last.has_frames, last.is_placed) = (false, false);
        (self.has_last_reads, self.has_said_disconnect) = (false, false);
        self.stream.set_interrupted(role, false);
        self.stream.replay_first(missing);
        Ok(())
    }

    /// Only the counts are still of use.
    pub(super) fn abandon_recovery(&mut self) {
        for last in &mut self.predecessors {
            (last.outage, last.has_frames, last.uncounted, last.is_placed) = Default::default();
            last.fruitless = 0;
        }
    }
}
