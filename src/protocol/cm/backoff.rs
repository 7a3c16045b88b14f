//! The connections that are wanted: a few are tried at a time, again after a pause, and not for ever.
//!
//! Only the peer's process answers a request, so one that is stopped is as silent as a dead host.
//! The deadline is extended while the peer's device or kernel shows that it is there.

use super::*;

/// Under way at once, so that a first all-to-all floods nobody.
const MAX_ACTIVE: usize = 32;
/// The pause doubles with each failure, so a peer that rejects them all takes about 10 s.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_FAILURES: u32 = 10;
const MAX_PATIENT_PAUSE: Duration = Duration::from_secs(1);
/// How long to leave the field to a peer whose own request has won.
const CROSSED_PAUSE: Duration = Duration::from_millis(250);
/// More than rdma_cm allows any request. One that is still open will never end.
const MAX_RDMACM_WAIT: Duration = Duration::from_secs(20 * 60);

/// The attempts at one connection.
struct Backoff {
    deadline: Duration,
    /// Whether it has outlived a deadline because the peer may only be stopped.
    is_extended: bool,
    failures: u32,
    last_fault: Fault,
}

impl Backoff {
    /// The pause before the next attempt, unless there is no hope. `is_connected` is whether
    /// another queue pair reaches the peer by the same port.
    fn fail(&mut self, fault: Fault, is_connected: bool) -> Option<Duration> {
        let pause = FIRST_PAUSE * (1 << self.failures);
        // A link comes back, and a full peer makes room at its next MPI call, so both have until
        // the deadline.
        let may_pass = fault.may_be_an_outage() || fault == Fault::PeerFull;
        let is_patient = may_pass && pause >= MAX_PATIENT_PAUSE;
        self.failures += u32::from(!is_patient);
        let was_last_hope = self.is_extended && fault.may_be_an_outage() && !is_connected;
        let is_hopeless = self.failures == MAX_FAILURES || fault.is_lasting() || was_last_hope;
        self.last_fault = fault;
        (!is_hopeless).then_some(if is_patient { MAX_PATIENT_PAUSE } else { pause })
    }
}

#[derive(Default)]
pub(super) struct Backoffs {
    active: BTreeMap<Wish, Backoff>,
    /// Those that wait for their turn, as a set and in order. The second may have others too.
    waiting: BTreeSet<Wish>,
    turns: VecDeque<Wish>,
    pub is_closing: bool,
}

impl Backoffs {
    /// Makes an endpoint's wishes those for `roles`.
    pub fn set_wanted(&mut self, id: EndpointId, roles: &[Role]) {
        let all = (id, Role::FIRST)..=(id, Role::Rma { rail: u8::MAX });
        self.active.extract_if(all.clone(), |(_, role), _| !roles.contains(role)).for_each(drop);
        self.waiting.extract_if(all, |(_, role)| !roles.contains(role)).for_each(drop);
        let new = roles.iter().map(|&role| (id, role)).filter(|it| !self.active.contains_key(it));
        self.turns.extend(new.filter(|&wish| self.waiting.insert(wish)));
    }
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    /// Starts on a connection, and says whether any one's turn had come.
    pub fn start_next(&mut self) -> bool {
        let Backoffs { active, waiting, turns, .. } = &mut self.backoffs;
        let mut turns = iter::from_fn(|| turns.pop_front_if(|_| active.len() < MAX_ACTIVE));
        let Some(wish) = turns.find(|wish| waiting.remove(wish)) else { return false };
        let (deadline, last_fault) = (Duration::MAX, Fault::Unanswered);
        active.insert(wish, Backoff { deadline, is_extended: false, failures: 0, last_fault });
        self.set_deadline(wish);
        self.attempt(wish);
        true
    }

    /// Brings forward the deadlines that were set before closing began.
    pub fn close(&mut self) {
        self.backoffs.is_closing = true;
        let latest = self.timers.now + self.timeout();
        let late = self.backoffs.active.iter().filter(|(_, it)| it.deadline > latest);
        let late: Vec<Wish> = late.map(|(&wish, _)| wish).collect();
        late.into_iter().for_each(|wish| _ = self.set_deadline(wish));
    }

    /// The one that this process sends on in a role, whichever side asked for it. A connection to
    /// itself has a passive end too, which answers an earlier serial.
    pub(super) fn connection_for(&self, (endpoint, role): Wish) -> Option<&Connection<F>> {
        let is_own = self.data.lock().handle_of(self.own.from()).id == endpoint;
        let is_passive = |it: &CmMessage| is_own && it.answers != 0 && it.answers < it.serial;
        self.connections_of(endpoint).find(|it| it.id.role() == role && !is_passive(&it.message))
    }

    /// Sends a request, unless the connection is already on its way.
    pub(super) fn attempt(&mut self, wish: Wish) {
        if self.backoffs.active.contains_key(&wish) && self.connection_for(wish).is_none() {
            self.request(wish).unwrap_or_else(|fault| self.attempt_failed(wish, Some(fault)));
        }
    }

    /// Plans the next attempt. With no fault, the request only lost to the peer's own.
    pub(super) fn attempt_failed(&mut self, wish @ (endpoint, role): Wish, fault: Option<Fault>) {
        let is_connected = self.data.lock().endpoint(endpoint).open_qp_beside(role).is_some();
        let Some(backoff) = self.backoffs.active.get_mut(&wish) else { return };
        match fault.map_or(Some(CROSSED_PAUSE), |fault| backoff.fail(fault, is_connected)) {
            Some(pause) => self.timers.after(pause, Timer::Retry(wish)),
            None => self.give_up(wish),
        }
    }

    /// If the endpoint wants the connection again by the next review, that is a fresh start.
    fn give_up(&mut self, wish @ (endpoint, role): Wish) {
        let fault = self.backoffs.active.remove(&wish).expect("it is under way").last_fault;
        self.with_endpoint(endpoint, |it, btl| it.on_unreachable(btl, role, fault));
    }

    fn set_deadline(&mut self, wish: Wish) -> &mut Backoff {
        let timeout = self.timeout();
        self.timers.after(timeout, Timer::Deadline(wish));
        let backoff = self.backoffs.active.get_mut(&wish).expect("it is under way");
        backoff.deadline = self.timers.now + timeout;
        backoff
    }

    pub(super) fn check_deadline(&mut self, wish @ (endpoint, role): Wish) {
        if self.backoffs.active.get(&wish).is_none_or(|it| it.deadline > self.timers.now) {
            return;
        }
        // A further port may have no path at all, so it waits only while the first does.
        let needs = self.needs_of(endpoint);
        let is_extra = |role| needs.routes.as_ref().and_then(|it| it.extra(role)).is_some();
        let mut deciding = if is_extra(role) { needs.wanted.clone() } else { vec![role] };
        deciding.retain(|&role| !is_extra(role) && self.may_be_stopped((endpoint, role), &needs));
        if deciding.is_empty() {
            return self.give_up(wish);
        }
        self.set_deadline(wish).is_extended = !is_extra(role);
        let Config { probe_interval, connect_timeout, .. } = self.plan.config;
        let beside = self.data.lock().endpoint(endpoint).open_qp_beside(role);
        if beside.is_some() && probe_interval.is_none() && !self.backoffs.is_closing {
            self.with_endpoint(endpoint, |it, btl| it.keep_alive(btl, connect_timeout, beside));
        }
    }

    /// Whether a request meets with silence from a peer that is known to be there, or will soon be
    /// known not to be.
    fn may_be_stopped(&self, wish @ (endpoint, role): Wish, needs: &Needs) -> bool {
        // A request with an old token is dropped in silence too.
        let routes = needs.routes.as_ref().filter(|it| needs.incarnation == Some(it.token as u32));
        let Some(port) = routes.and_then(|it| Some(it.of(role)?.port)) else { return false };
        let waited = self.connection_for(wish).map(|connection| connection.waited);
        let has_long_waited = waited >= Some(self.timeout() / 2);
        let fault = self.backoffs.active.get(&wish).map_or(&Fault::Unanswered, |it| &it.last_fault);
        if self.data.lock().endpoint(endpoint).open_qp_beside(role).is_some() {
            return has_long_waited || fault.is_silence();
        }
        // On InfiniBand and RoCE, rdma_cm ends a request that nobody receives or listens for, and
        // the peer's kernel asks for more time for one that its process has yet to read.
        let is_timed = port.method == Method::Rdmacm && !port.link.has_no_retry_limit();
        let has_timed_out = fault.is_silence() && *fault != Fault::Unanswered;
        is_timed && !has_timed_out && has_long_waited && waited < Some(MAX_RDMACM_WAIT)
    }
}
