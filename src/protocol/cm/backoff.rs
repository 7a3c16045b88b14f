//! The connections that are wanted: a few are tried at a time, by each route in turn, again after a
//! pause, and not for ever.
//!
//! Only the peer's process answers a request, so one that is stopped is as silent as a dead host.
//! The deadline is extended while the peer's device or kernel shows that it is there.

use super::*;

/// Requests that are too young to be resent, so that a first all-to-all floods nobody.
const MAX_FRESH: usize = 32;
/// Every peer on a rail may need a new connection at once, and their deadlines are running.
const MAX_FRESH_IN_RECOVERY: usize = 256;
/// The pause doubles with each failure, so a peer that rejects them all takes about 10 s.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_REJECTIONS: u32 = 10;
const MAX_PATIENT_PAUSE: Duration = Duration::from_secs(1);
/// How long to leave the field to a peer whose own request has won.
pub(super) const CROSSED_PAUSE: Duration = Duration::from_millis(250);
/// Where a fresh attempt may do better, a silent one is given up after this. Each round of the routes
/// doubles it, twice at most, since a busy peer is slow too.
pub(super) const FIRST_ATTEMPT_TIME: Duration = Duration::from_millis(1500);
/// More than rdma_cm allows any request. One that is still open will never end.
const MAX_RDMACM_WAIT: Duration = Duration::from_secs(20 * 60);

/// The attempts at one connection.
#[derive(Default)]
struct Backoff {
    want: Want,
    /// A recovery's starts at once, and any other's with its first attempt.
    deadline: Option<Duration>,
    /// Whether it has outlived a deadline because the peer may only be stopped.
    is_extended: bool,
    is_in_line: bool,
    failures: u32,
    /// The failures in a row that no outage explains.
    rejections: u32,
    last_fault: Fault,
    /// For how long the attempts that were given up had gone unanswered.
    silence: Duration,
    /// The route of the present attempt, or of the next.
    route: Option<usize>,
    /// A bit for each route on which an attempt has ended, and for each that is hopeless.
    tried: u8,
    hopeless: u8,
}

impl Backoff {
    /// Whether the last attempt has shown the peer to be there.
    fn was_rejected(&self) -> bool {
        self.rejections > 0 || self.last_fault == Fault::PeerEvicting
    }

    /// The pause before the next attempt, unless there is no hope. `is_connected` is whether
    /// another queue pair reaches the peer.
    fn fail(&mut self, fault: Fault, routes: usize, is_connected: bool) -> Option<Duration> {
        use Fault::*;
        let (route, is_recovery) = (self.route.unwrap_or(0), self.want.is_recovery);
        // In a recovery, the broken queue pair may still hold what its successor lacks.
        let is_final = if is_recovery {
            matches!(fault, NotListening | DeviceLost(_))
        } else {
            fault.is_lasting()
        };
        self.hopeless |= u8::from(is_final) << route;
        // A link comes back, and a full peer makes room, so both have until the deadline.
        let may_pass = fault.may_be_an_outage()
            || fault.is_lasting()
            || matches!(fault, PeerFull | PeerEvicting);
        self.rejections = if may_pass { 0 } else { self.rejections + 1 };
        // A peer that has answered is no longer stopped, so its old silence extends no deadline.
        if matches!(fault, PeerFull | PeerEvicting) {
            self.silence = Duration::ZERO;
        }
        let was_last_hope = self.is_extended && fault.may_be_an_outage() && !is_connected;
        let is_hopeless = self.hopeless.count_ones() as usize >= routes
            || self.rejections == MAX_REJECTIONS
            || was_last_hope
            || (is_recovery && fault == GivenUp);
        let next = if fault == PeerEvicting { route } else { (route + 1) % routes };
        let pause = match self.rejections {
            _ if fault == Unanswered || self.tried >> next & 1 == 0 => Duration::ZERO,
            0 => MAX_PATIENT_PAUSE.min(FIRST_PAUSE * (1 << self.failures.min(6))),
            rejections => FIRST_PAUSE * (1 << (rejections - 1)),
        };
        (self.route, self.failures, self.last_fault) = (Some(next), self.failures + 1, fault);
        (!is_hopeless).then_some(pause)
    }
}

#[derive(Default)]
pub(super) struct Backoffs {
    all: BTreeMap<Wish, Backoff>,
    /// Those that wait for their turn. It may have others too.
    line: VecDeque<Wish>,
    /// This process's requests that have not been answered, and those of them that are fresh.
    pub requests: BTreeSet<QpId>,
    pub fresh: BTreeSet<QpId>,
    pub is_closing: bool,
}

impl Backoffs {
    pub fn join_line(&mut self, wish: Wish) {
        let Some(backoff) = self.all.get_mut(&wish).filter(|it| !it.is_in_line) else { return };
        backoff.is_in_line = true;
        if backoff.want.is_recovery && backoff.failures == 0 {
            self.line.push_front(wish);
        } else {
            self.line.push_back(wish);
        }
    }

    fn first_in_line(&mut self) -> Option<(Wish, bool)> {
        let is_waiting = |wish: &Wish| self.all.get(wish).is_some_and(|it| it.is_in_line);
        while self.line.pop_front_if(|wish| !is_waiting(wish)).is_some() {}
        self.line.front().map(|&wish| (wish, self.all[&wish].want.is_recovery))
    }

    pub fn has_line(&mut self) -> bool {
        self.first_in_line().is_some()
    }

    pub fn end_request(&mut self, id: QpId) {
        self.requests.remove(&id);
        self.fresh.remove(&id);
    }
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    /// Makes an endpoint's wishes those that it has now.
    pub(super) fn set_wanted(&mut self, id: EndpointId, wanted: &[Want]) {
        let all = (id, Role::FIRST)..=(id, Role::Failback);
        self.backoffs.all.extract_if(all, |_, it| !wanted.contains(&it.want)).for_each(drop);
        for &want in wanted {
            let wish = (id, want.role);
            let Entry::Vacant(entry) = self.backoffs.all.entry(wish) else { continue };
            entry.insert(Backoff { want, ..Backoff::default() });
            self.backoffs.join_line(wish);
            if want.is_recovery {
                self.set_deadline(wish);
            }
        }
    }

    /// Starts an attempt, and says whether any one's turn had come.
    pub fn start_next(&mut self) -> bool {
        let Some((wish, is_recovery)) = self.backoffs.first_in_line() else { return false };
        let is_on_its_way = self.connection_for(wish).is_some();
        let max_fresh = if is_recovery { MAX_FRESH_IN_RECOVERY } else { MAX_FRESH };
        if !is_on_its_way
            && (self.backoffs.fresh.len() >= max_fresh || !self.find_room_to_request())
        {
            return false;
        }
        let backoff = self.backoffs.all.get_mut(&wish).expect("it is in line");
        backoff.is_in_line = false;
        if backoff.deadline.is_none() {
            self.set_deadline(wish);
        }
        self.backoffs.line.pop_front();
        if !is_on_its_way {
            self.request(wish).unwrap_or_else(|fault| self.attempt_failed(wish, Err(fault)));
        }
        true
    }

    /// Brings forward the deadlines that were set before closing began.
    pub fn close(&mut self) {
        self.backoffs.is_closing = true;
        let latest = Some(self.timers.now + self.plan.config.close_timeout);
        let late = self.backoffs.all.iter().filter(|(_, it)| it.deadline > latest);
        let late: Vec<Wish> = late.map(|(&wish, _)| wish).collect();
        late.into_iter().for_each(|wish| _ = self.set_deadline(wish));
    }

    /// The one that this process sends on in a role, whichever side asked for it.
    pub(super) fn connection_for(&self, (endpoint, role): Wish) -> Option<&Connection<F>> {
        self.connections_of(endpoint).find(|it| it.id.role() == role && !it.is_own_passive_end)
    }

    /// The first route that may work, from where the last attempt left off or else from the role's home.
    pub(super) fn choose_route(&mut self, wish: Wish, routes: &[Route]) -> Result<Route> {
        let in_turn =
            |first: usize| (0..routes.len()).map(move |step| (first + step) % routes.len());
        let trusted = in_turn(wish.1.home()).find(|&index| !routes[index].is_suspect);
        let backoff = self.backoffs.all.get_mut(&wish).expect("it is under way");
        let first = *backoff.route.get_or_insert(trusted.unwrap_or(wish.1.home()) % routes.len());
        let mut fault = None;
        for index in in_turn(first) {
            let Route { rail, .. } = routes[index];
            if let Err(lost) = self.data.lock().btl().check_not_lost(rail) {
                backoff.hopeless |= 1 << index;
                fault.get_or_insert(lost);
            }
            if backoff.hopeless >> index & 1 == 0 {
                if self.fabric.is_port_active(rail) {
                    backoff.route = Some(index);
                    return Ok(routes[index]);
                }
                fault = Some(Fault::PortDown);
                self.data.lock().endpoint(wish.0).blame_port(rail);
            }
            backoff.tried |= 1 << index;
        }
        Err(fault.unwrap_or(Fault::NoRoute))
    }

    /// Whether a request has come by a route on which its role has just broken, while others are untried.
    /// That route may take handshakes and nothing else.
    pub(super) fn avoids(&self, wish: Wish, rail: usize) -> bool {
        let Some(backoff) = self.backoffs.all.get(&wish).filter(|it| it.want.is_recovery) else {
            return false;
        };
        let routes = self.needs_of(wish.0).routes.map(|routes| routes.all).unwrap_or_default();
        let is_untried =
            |(index, it): (usize, &Route)| !it.is_suspect && backoff.tried >> index & 1 == 0;
        routes.iter().any(|it| it.rail == rail && it.is_suspect)
            && routes.iter().enumerate().any(is_untried)
    }

    /// Whether an attempt that has gone unanswered for so long should make way for another.
    pub(super) fn is_overdue(&mut self, wish: Wish, waited: Duration) -> bool {
        let (routes, is_connected) =
            self.with_endpoint(wish.0, |it, _| (it.route_count(), it.open_qp().is_some()));
        let is_crowded = self.is_crowded();
        let Some(backoff) = self.backoffs.all.get_mut(&wish) else { return false };
        // Past the deadline, it may be all that shows the peer to be there.
        let may_end = (backoff.want.is_recovery || routes > 1 || is_crowded)
            && (is_connected || !backoff.is_extended);
        let doublings = (backoff.failures / routes as u32).min(2);
        let is_overdue = may_end && waited > FIRST_ATTEMPT_TIME * (1 << doublings);
        backoff.silence += if is_overdue { waited } else { Duration::ZERO };
        is_overdue
    }

    /// The peer may have chosen the queue pair's route.
    pub(super) fn connection_failed(&mut self, id: QpId, outcome: Result<Duration>) {
        let wish = (id.endpoint(), id.role());
        self.take_route_on(wish, id.rail());
        self.attempt_failed(wish, outcome);
    }

    pub(super) fn take_route_on(&mut self, wish: Wish, rail: usize) {
        let routes = self.needs_of(wish.0).routes.into_iter().flat_map(|routes| routes.all);
        if let Some(route) = routes.map(|it| it.rail).position(|other| other == rail) {
            self.backoffs.all.entry(wish).and_modify(|it| it.route = Some(route));
        }
    }

    /// Plans the next attempt, after a fault or else after the given pause.
    pub(super) fn attempt_failed(&mut self, wish: Wish, outcome: Result<Duration>) {
        let (routes, is_connected) =
            self.with_endpoint(wish.0, |it, _| (it.route_count(), it.open_qp().is_some()));
        let Some(backoff) = self.backoffs.all.get_mut(&wish) else { return };
        backoff.tried |= backoff.route.map_or(0, |route| 1 << route);
        let is_alive = outcome == Err(Fault::PeerEvicting);
        let pause = outcome.map_or_else(|fault| backoff.fail(fault, routes, is_connected), Some);
        let Some(pause) = pause else { return self.give_up(wish) };
        if is_alive {
            self.set_deadline(wish);
        }
        // Up to a quarter more, so that ranks which failed together do not try again together.
        let jitter = self.own.first_psn() % 256;
        self.timers.after(pause + pause * jitter / 1024, Timer::Retry(wish));
    }

    /// If the endpoint wants the connection again by the next review, that is a fresh start.
    fn give_up(&mut self, wish @ (endpoint, role): Wish) {
        let Backoff { want, last_fault, .. } =
            self.backoffs.all.remove(&wish).expect("it is under way");
        self.with_endpoint(endpoint, |it, btl| {
            if it.needs().wanted.contains(&want) {
                it.on_unreachable(btl, role, last_fault);
            }
        });
    }

    fn set_deadline(&mut self, wish: Wish) -> &mut Backoff {
        let is_recovery = self.backoffs.all[&wish].want.is_recovery;
        let Config { connect_timeout, recovery_timeout, .. } = self.plan.config;
        let time = recovery_timeout.filter(|_| is_recovery).unwrap_or(connect_timeout);
        self.postpone(wish, self.within_closing(time))
    }

    fn postpone(&mut self, wish: Wish, time: Duration) -> &mut Backoff {
        self.timers.after(time, Timer::Deadline(wish));
        let backoff = self.backoffs.all.get_mut(&wish).expect("it is under way");
        backoff.deadline = Some(self.timers.now + time);
        backoff
    }

    pub(super) fn check_deadline(&mut self, wish @ (endpoint, _): Wish) {
        let is_due =
            |it: &&Backoff| it.deadline.is_some_and(|deadline| deadline <= self.timers.now);
        let Some(backoff) = self.backoffs.all.get(&wish).filter(is_due) else { return };
        let needs = self.needs_of(endpoint);
        let routes = needs.routes.as_ref().map_or(0, |routes| routes.all.len());
        // It is not the peer's fault that this process has had no room to ask.
        let has_untried =
            backoff.want.is_recovery && (backoff.tried.count_ones() as usize) < routes;
        let was_answered = backoff.failures == 0 || backoff.was_rejected();
        if has_untried || (backoff.is_in_line && was_answered) {
            self.postpone(wish, FIRST_ATTEMPT_TIME);
            return;
        }
        if !self.may_be_stopped(wish, &needs) {
            return self.give_up(wish);
        }
        self.set_deadline(wish).is_extended = true;
        let Config { probe_interval, connect_timeout, .. } = self.plan.config;
        let beside = self.data.lock().endpoint(endpoint).open_qp();
        if beside.is_some() && probe_interval.is_none() && !self.backoffs.is_closing {
            self.with_endpoint(endpoint, |it, btl| it.keep_alive(btl, connect_timeout, beside));
        }
    }

    /// Whether a request meets with silence from a peer that is known to be there, or will soon be
    /// known not to be.
    fn may_be_stopped(&self, wish: Wish, needs: &Needs) -> bool {
        // A request with an old token is dropped in silence too.
        let routes = needs.routes.as_ref().filter(|it| needs.incarnation == Some(it.token as u32));
        let Backoff { want, silence, last_fault: fault, is_extended, route, .. } =
            &self.backoffs.all[&wish];
        let Some(Routes { all, .. }) = routes else { return false };
        let (port, connection) =
            (all[route.unwrap_or(0) % all.len()].port, self.connection_for(wish));
        // The peer's first frame may be waiting for CQEs that its own dead peers hold until they time out.
        let has_replied = connection.is_some_and(|it| it.qp.is_none());
        if has_replied && port.link.active_side_sends_first() && !is_extended && !want.is_recovery {
            return true;
        }
        let waited = *silence + connection.map_or(Duration::ZERO, |it| it.waited);
        let has_long_waited = waited >= self.timeout() / 2;
        if self.data.lock().endpoint(wish.0).open_qp().is_some() {
            return has_long_waited || fault.is_silence();
        }
        // On InfiniBand and RoCE, rdma_cm ends a request that nobody receives or listens for, and
        // the peer's kernel asks for more time for one that its process has yet to read.
        let method = connection.map_or(port.method, |it| self.fabric.method_of(&it.handle));
        let is_timed = method == Method::Rdmacm && !port.link.has_no_retry_limit();
        let has_timed_out = fault.is_silence() && *fault != Fault::Unanswered;
        is_timed
            && !want.is_recovery
            && !has_timed_out
            && has_long_waited
            && waited < MAX_RDMACM_WAIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_ends_a_peers_silence() {
        for (fault, seconds) in [(Fault::Unanswered, 40), (Fault::PeerFull, 0)] {
            let mut backoff = Backoff { silence: Duration::from_secs(40), ..Backoff::default() };
            assert!(backoff.fail(fault, 2, false).is_some());
            assert_eq!(backoff.silence.as_secs(), seconds);
        }
    }
}
