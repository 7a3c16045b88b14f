//! Who an endpoint's peer is, and the connections that the endpoint wants and has.

use super::*;

/// How long TCP is left to retry while another route may work.
const MAX_SILENCE_WITH_A_SPARE: Duration = Duration::from_secs(10);

/// A connection that an endpoint waits for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Want {
    pub role: Role,
    /// Tells it from an earlier want in the role.
    pub predecessors: u32,
    pub is_recovery: bool,
}

/// What the connection manager needs to know. It holds only until the lock is let go.
pub struct Needs {
    /// Empty until there are routes.
    pub wanted: Vec<Want>,
    pub routes: Option<Routes>,
    /// The rails of the routes that roles have left, or would avoid.
    pub homes: Vec<usize>,
    pub incarnation: Option<u32>,
    pub revivals: u32,
    pub has_failed: bool,
}

impl Needs {
    pub fn wants(&self, role: Role) -> bool {
        self.wanted.iter().any(|want| want.role == role)
    }
}

impl<F: Fabric, C: Client> Endpoint<F, C> {
    pub fn needs(&self) -> Needs {
        let wanted = self.wanted.iter().filter(|_| self.routes.is_some());
        let routes = self.routes.iter().flat_map(|it| &it.all).filter(|_| self.route_count() > 1);
        let suspects = routes.filter(|route| route.is_suspect).map(|route| route.rail);
        Needs {
            wanted: wanted.map(|&role| self.want_of(role)).collect(),
            routes: self.routes.clone(),
            homes: self.away().map(|(_, home)| home).chain(suspects).collect(),
            incarnation: self.incarnation,
            revivals: self.revivals,
            has_failed: self.health == Health::Failed,
        }
    }

    /// At least 1.
    pub fn route_count(&self) -> usize {
        self.routes.as_ref().map_or(1, |routes| routes.all.len())
    }

    /// As far as is known.
    pub fn has_other_route(&self) -> bool {
        self.routes.as_ref().is_none_or(|routes| routes.all.len() > 1)
    }

    pub(super) fn suspect(&mut self, rail: usize, is_suspect: bool) {
        let routes = self.routes.iter_mut().flat_map(|routes| &mut routes.all);
        routes.filter(|it| it.rail == rail).for_each(|route| route.is_suspect = is_suspect);
    }

    /// A peer with no message queue pair finalizes without a word. If it starts again, its new modex
    /// entry must be read.
    pub(super) fn forget_routes_if_unused(&mut self, btl: &mut Btl<F, C>) {
        if self.health == Health::Alive && self.qps.live().next().is_none() && !self.is_busy(btl) {
            (self.routes, self.is_resolved) = (None, false);
        }
    }

    pub(super) fn is_own_passive_end(&mut self, btl: &Btl<F, C>, id: QpId) -> bool {
        self.name == btl.name() && self.qps.get(id).is_some_and(|qp| !qp.params().is_active)
    }

    pub fn is_resolved(&self) -> bool {
        self.is_resolved
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.routes.is_some() || self.qps.iter().any(Qp::is_live)
    }

    pub fn is_busy(&self, btl: &mut Btl<F, C>) -> bool {
        self.has_work(btl) || !self.wanted.is_empty()
    }

    /// Gives the endpoint its modex entry, or the reason why there is none, which fails it.
    #[cold]
    pub fn resolve(&mut self, btl: &mut Btl<F, C>, entry: Result<ModexEntry>) {
        if !self.is_resolved
            && let Err(fault) = entry.and_then(|entry| self.read_entry(btl, &entry))
        {
            // An entry is read only for work that is about to be queued.
            self.lose(btl, (fault, 0), true, None);
        }
    }

    pub(super) fn read_entry(&mut self, btl: &mut Btl<F, C>, entry: &ModexEntry) -> Result<()> {
        let incarnation = entry.token as u32;
        match self.health {
            Health::Departed if self.incarnation == Some(incarnation) => Err(Fault::Departed)?,
            Health::Departed => self.revive(btl, incarnation),
            _ if self.incarnation != Some(incarnation) && self.is_in_doubt() => {
                Err(Fault::Restarted)?
            }
            _ => {}
        }
        let routes = Routes::new(btl, self.name, entry)?;
        if !self.is_in_use() {
            self.set_incarnation(incarnation);
        }
        if !self.wanted.is_empty() {
            btl.add_task(Task::Review(self.id));
        }
        self.rma.reroute(&routes);
        (self.routes, self.is_resolved, self.target) = (Some(routes), true, None);
        Ok(())
    }

    fn has_older_entry(&self, entry: &ModexEntry) -> bool {
        self.routes.as_ref().is_some_and(|routes| routes.token != entry.token)
    }

    /// Breaks the connections to a process that `entry` shows to have started again. Their
    /// disconnections were lost, or have yet to be read.
    pub fn break_outdated(&mut self, btl: &mut Btl<F, C>, entry: &ModexEntry) {
        if self.has_older_entry(entry) && self.incarnation != Some(entry.token as u32) {
            self.qps.live().for_each(|qp| qp.fail(btl.rail(qp.id()), Fault::Restarted));
            if self.is_in_doubt() {
                self.fail(btl, Fault::Restarted, 0);
            }
        }
    }

    /// A lost peer gets another chance if it was released or has started again.
    pub fn add_again(&mut self, btl: &mut Btl<F, C>, entry: &ModexEntry) -> Result<()> {
        let was_released = mem::take(&mut self.is_released);
        match self.health {
            Health::Alive if self.has_older_entry(entry) => {}
            Health::Failed if was_released || self.incarnation != Some(entry.token as u32) => {}
            _ => return Ok(()),
        }
        self.revive(btl, entry.token as u32);
        if self.is_in_use() { self.read_entry(btl, entry) } else { Ok(()) }
    }

    /// Checks a request against what is known of the process that made it, or says how to reject it.
    pub fn recognize(&mut self, btl: &mut Btl<F, C>, incarnation: u32) -> Result<(), CmKind> {
        if *self.incarnation.get_or_insert(incarnation) == incarnation {
            return if self.health == Health::Alive { Ok(()) } else { Err(CmKind::Disconnect) };
        }
        // The old transport's last messages come first.
        if let Some(qp) = self.qps.live().next() {
            qp.fail(btl.rail(qp.id()), Fault::Restarted);
            return Err(CmKind::Crossed);
        }
        if self.is_in_doubt() {
            self.fail(btl, Fault::Restarted, 0);
        }
        self.revive(btl, incarnation);
        Ok(())
    }

    /// A process that has started again counts from 0.
    fn set_incarnation(&mut self, incarnation: u32) {
        if self.incarnation.replace(incarnation) != Some(incarnation) {
            self.predecessors = Default::default();
            self.rma.forget_served();
            self.stream.forget_interruptions();
        }
    }

    /// How a process that is closing rejects a request in `role`, if it does.
    pub fn rejection_while_closing(&mut self, btl: &mut Btl<F, C>, role: Role) -> Option<CmKind> {
        self.qps.take_back_budgets(btl.rails());
        let has_frames =
            self.stream.is_interrupted() || self.qps.live().any(|qp| qp.has_uncounted());
        match role {
            _ if !btl.is_closing() || self.is_busy(btl) => None,
            // Placed is not counted: the peer's device goes on for a moment after the peer has given it up.
            Role::Messages { .. } if self.has_inherited_frames(role) => None,
            _ if !has_frames => Some(CmKind::Closing),
            // The peer may lack frames that its device had, so it must not take this process for gone.
            Role::Messages { .. } => None,
            _ => Some(CmKind::Evicting),
        }
    }

    fn revive(&mut self, btl: &mut Btl<F, C>, incarnation: u32) {
        if self.health == Health::Departed {
            self.abandon(btl, Outcome::Done, |_| false);
        }
        self.set_incarnation(incarnation);
        (self.health, self.target, self.has_said_disconnect) = (Health::Alive, None, false);
        (self.revivals, self.is_resolved, self.has_last_reads) = (self.revivals + 1, false, false);
        // Requests with the old token will never be answered, and would win against the peer's.
        btl.add_task(Task::Review(self.id));
    }

    pub(super) fn want(&mut self, btl: &mut Btl<F, C>, role: Role) {
        let is_broken = self.qps.in_role(role).is_some_and(|qp| qp.fault().is_some());
        if self.health == Health::Alive && !is_broken && !self.wanted.contains(&role) {
            self.wanted.push(role);
            btl.add_connection();
            btl.add_task(Task::Review(self.id));
        }
    }

    pub(super) fn stop_wanting(&mut self, btl: &mut Btl<F, C>, role: Role) {
        if self.wanted.extract_if(.., |other| *other == role).count() > 0 {
            btl.remove_connection();
            btl.add_task(Task::Review(self.id));
        }
    }

    /// Takes a queue pair whose handshake began after `revivals`. It is closed at once if the peer
    /// that it was made for has gone meanwhile.
    pub fn add_qp(&mut self, btl: &mut Btl<F, C>, mut qp: Qp<F>, revivals: u32) {
        let (id, is_active) = (qp.id(), qp.params().is_active);
        if is_active && qp.params().link.active_side_sends_first() {
            qp.queue(Pending::Control(Control::ReadyToReceive, Purpose::None));
        }
        btl.rail(id).check_not_lost().unwrap_or_else(|fault| qp.fail(btl.rail(id), fault));
        self.qps.add((is_active || self.name != btl.name()).then_some(id.role()), qp);
        btl.add_connection();
        if (self.health, self.revivals) != (Health::Alive, revivals) {
            self.close_qp(btl, id);
        }
    }

    /// The other end is known to be ready.
    pub fn on_ready(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        let Some(qp) = self.qps.get(id).filter(|qp| qp.is_connecting()) else { return };
        qp.enter(btl.rail(id), State::Open);
        btl.counters().connections += 1;
        self.was_ever_connected = true;
        if let Some(qp) = self.qps.in_role(id.role()).filter(|qp| qp.id() == id) {
            if id.role() == Role::FIRST && qp.can_send() {
                qp.serve(self.stream.share_fast_path());
            }
            self.suspect(id.rail(), false);
            self.stop_wanting(btl, id.role());
            self.resume(btl, id).unwrap_or_else(|fault| self.fail(btl, fault, id.rail()));
        }
        self.schedule(btl);
    }

    /// Any queue pair that is open.
    pub fn open_qp(&self) -> Option<QpId> {
        self.qps.iter().find(|qp| qp.can_send()).map(Qp::id)
    }

    /// Tests the queue pairs that have been silent for `interval`, or `only` one.
    pub fn keep_alive(&mut self, btl: &mut Btl<F, C>, interval: Duration, only: Option<QpId>) {
        // A keepalive waits behind its queue pair's transfers, so one for messages tells sooner. But
        // that may be waiting for a CQE.
        let can_tell = |qp: &Qp<F>| !qp.id().is_rma() && qp.can_send() && !qp.has_keepalive();
        let tests_all = btl.is_closing() || (self.is_busy(btl) && !self.qps.iter().any(can_tell));
        let needs_test = |qp: &Qp<F>| {
            let is_untimed =
                qp.purposes().next().is_some() && qp.params().link.has_no_retry_limit();
            // No timer of this end's runs while a reply is on its way.
            tests_all || !qp.id().is_rma() || is_untimed || self.rma.awaits_reply_in(qp.id().role())
        };
        let Config { close_timeout, connect_timeout, recovery_timeout, .. } = *btl.config();
        let can_move = recovery_timeout.is_some() && self.route_count() > 1;
        let timeout = if btl.is_closing() { close_timeout } else { connect_timeout };
        let timeout = if can_move { timeout.min(MAX_SILENCE_WITH_A_SPARE) } else { timeout };
        let is_chosen = |qp: &Qp<F>| only.map_or(needs_test(qp), |id| id == qp.id());
        for id in self.qps.live_ids(|qp| qp.can_send() && is_chosen(qp)) {
            self.with_qp(btl, id, |qp, rail| qp.keep_alive(rail, interval, timeout));
        }
    }
}
