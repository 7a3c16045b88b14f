//! Who an endpoint's peer is, and the connections that the endpoint wants and has.

use super::*;

/// What the connection manager needs to know. It holds only until the lock is let go.
pub struct Needs {
    pub wanted: Vec<Role>,
    pub routes: Option<Routes>,
    pub incarnation: Option<u32>,
    pub revivals: u32,
    pub has_failed: bool,
}

impl<F: Fabric, C: Client> Endpoint<F, C> {
    pub fn needs(&self) -> Needs {
        let (wanted, routes, has_failed) =
            (self.wanted.clone(), self.routes.clone(), self.health == Health::Failed);
        Needs { wanted, routes, incarnation: self.incarnation, revivals: self.revivals, has_failed }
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
            self.lose(btl, fault, 0, true);
        }
    }

    fn read_entry(&mut self, btl: &mut Btl<F, C>, entry: &ModexEntry) -> Result<()> {
        let incarnation = entry.token as u32;
        match self.health {
            Health::Departed if self.incarnation == Some(incarnation) => Err(Fault::Departed)?,
            Health::Departed => self.revive(btl, incarnation),
            _ => {}
        }
        let routes = Routes::new(btl, self.name, entry)?;
        if !self.is_in_use() {
            self.incarnation = Some(incarnation);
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
            self.qps.live().for_each(|qp| qp.fail(btl.rail(qp.id()), Fault::Disconnected));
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
            qp.fail(btl.rail(qp.id()), Fault::Disconnected);
            return Err(CmKind::Crossed);
        }
        self.revive(btl, incarnation);
        Ok(())
    }

    fn revive(&mut self, btl: &mut Btl<F, C>, incarnation: u32) {
        if self.health == Health::Departed {
            self.abandon(btl, Outcome::Done, |_| false);
        }
        (self.health, self.incarnation, self.target) = (Health::Alive, Some(incarnation), None);
        (self.revivals, self.is_resolved, self.has_last_reads) = (self.revivals + 1, false, false);
        // Requests with the old token will never be answered, and would win against the peer's.
        btl.add_task(Task::Review(self.id));
    }

    pub(super) fn want(&mut self, btl: &mut Btl<F, C>, role: Role) {
        let is_broken = self.qps.in_role(role).is_some_and(|qp| qp.fault().is_some());
        if self.health == Health::Alive && !is_broken && !self.wanted.contains(&role) {
            debug_assert!(self.routes.is_some());
            self.wanted.push(role);
            btl.connections += 1;
            btl.add_task(Task::Review(self.id));
        }
    }

    pub(super) fn stop_wanting(&mut self, btl: &mut Btl<F, C>, role: Role) {
        if self.wanted.extract_if(.., |other| *other == role).count() > 0 {
            btl.connections -= 1;
            btl.add_task(Task::Review(self.id));
        }
    }

    /// Takes a queue pair whose handshake began after `revivals`. It is closed at once if the peer
    /// that it was made for has gone meanwhile.
    pub fn add_qp(&mut self, btl: &mut Btl<F, C>, mut qp: Qp<F>, is_active: bool, revivals: u32) {
        let id = qp.id();
        if is_active && qp.terms().link.active_side_sends_first() {
            qp.queue(Pending::Control(Control::ReadyToReceive, Purpose::None));
        }
        btl.rail(id).check_not_lost().unwrap_or_else(|fault| qp.fail(btl.rail(id), fault));
        self.qps.0.reserve_exact(1);
        self.qps.0.push(((is_active || self.name != btl.name).then_some(id.role()), qp));
        btl.connections += 1;
        if (self.health, self.revivals) != (Health::Alive, revivals) {
            self.close_qp(btl, id);
        }
    }

    /// The other end is known to be ready.
    pub fn open_qp(&mut self, btl: &mut Btl<F, C>, id: QpId) {
        let Some(qp) = self.qps.get(id).filter(|qp| qp.is_connecting()) else { return };
        qp.enter(btl.rail(id), State::Open);
        btl.counters.connections += 1;
        self.was_ever_connected = true;
        if let Some(qp) = self.qps.in_role(id.role()).filter(|qp| qp.id() == id) {
            if id.role() == Role::FIRST && qp.can_send() {
                qp.serve(Arc::clone(&self.stream.fast_path));
            }
            self.stop_wanting(btl, id.role());
        }
        self.schedule(btl);
    }

    /// An open queue pair on the rail that `role` takes.
    pub fn open_qp_beside(&self, role: Role) -> Option<QpId> {
        let rail = self.routes.as_ref()?.of(role)?.rail;
        self.qps.iter().find(|qp| qp.id().rail() == rail && qp.can_send()).map(Qp::id)
    }

    /// No connection can be made in this role.
    pub fn on_unreachable(&mut self, btl: &mut Btl<F, C>, role: Role, fault: Fault) {
        let (Some(routes), true) = (&mut self.routes, self.wanted.contains(&role)) else { return };
        let Some(index) = routes.extra(role) else {
            let rail = routes.of(role).map_or(0, |route| route.rail);
            return self.fail(btl, fault, rail);
        };
        // Addresses can promise a path that is not there, and then the first route takes over.
        routes.all.remove(index);
        self.rma.reroute(routes);
        self.qps.in_role(role).map(|qp| qp.id()).into_iter().for_each(|id| self.close_qp(btl, id));
        self.stop_wanting(btl, role);
        self.schedule(btl);
    }

    /// Tests the queue pairs that have been silent for `interval`, or `only` one.
    pub fn keep_alive(&mut self, btl: &mut Btl<F, C>, interval: Duration, only: Option<QpId>) {
        // A keepalive waits behind its queue pair's transfers, so one for messages tells sooner. But
        // that may be waiting for a CQE.
        let can_tell = |qp: &Qp<F>| !qp.id().is_rma() && qp.can_send() && !qp.has_keepalive();
        let tests_all = btl.is_closing || (self.is_busy(btl) && !self.qps.iter().any(can_tell));
        let needs_test = |qp: &Qp<F>| {
            let has_work = qp.purposes().next().is_some() || self.rma.awaits_reply_on(qp.id());
            tests_all || !qp.id().is_rma() || (has_work && qp.terms().link.has_no_retry_limit())
        };
        let Config { close_timeout, connect_timeout, .. } = btl.config;
        let timeout = if btl.is_closing { close_timeout } else { connect_timeout };
        let is_chosen = |qp: &Qp<F>| only.map_or(needs_test(qp), |id| id == qp.id());
        for id in self.qps.live_ids(|qp| qp.can_send() && is_chosen(qp)) {
            self.with_qp(btl, id, |qp, rail| qp.keep_alive(rail, interval, timeout));
        }
    }
}
