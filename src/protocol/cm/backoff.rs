//! The connections that are wanted: a few are tried at a time, again after a pause, and not for ever.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::protocol::fault::Fault;
use crate::protocol::ids::EndpointId;
use crate::protocol::qp::Role;

/// Under way at once, so that a first all-to-all floods nobody.
const MAX_ACTIVE: usize = 32;

/// The pause doubles with each failure, so a peer that rejects them all takes about 10 s.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_FAILURES: u32 = 10;
const MAX_PATIENT_PAUSE: Duration = Duration::from_secs(1);

pub type Target = (EndpointId, Role);

/// The attempts at one connection.
pub struct Backoff {
    pub deadline: Duration,
    /// Whether it has outlived a deadline because the peer may only be stopped.
    pub is_extended: bool,
    failures: u32,
    last_fault: Fault,
}

impl Backoff {
    pub fn last_fault(&self) -> &Fault {
        &self.last_fault
    }

    /// The pause before the next attempt, unless there is no hope. `is_connected` is whether
    /// another queue pair reaches the peer by the same port.
    pub fn fail(&mut self, fault: Fault, is_connected: bool) -> Option<Duration> {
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
pub struct Backoffs {
    /// One has no entry while it waits for its turn.
    wanted: BTreeMap<Target, Option<Backoff>>,
    waiting: VecDeque<Target>,
    active: usize,
}

impl Backoffs {
    /// Makes an endpoint's entries those for `roles`.
    pub fn set_wanted(&mut self, id: EndpointId, roles: &[Role]) {
        let all = (id, Role::FIRST)..=(id, Role::Rma { rail: u8::MAX });
        let ended = self.wanted.extract_if(all, |(_, role), _| !roles.contains(role));
        self.active -= ended.filter(|(_, backoff)| backoff.is_some()).count();
        for &role in roles {
            self.wanted.entry((id, role)).or_insert_with(|| {
                self.waiting.push_back((id, role));
                None
            });
        }
    }

    pub fn remove(&mut self, target: Target) {
        self.active -= usize::from(self.wanted.remove(&target).flatten().is_some());
    }

    /// The next whose turn has come. Its deadline has yet to be set.
    pub fn start_next(&mut self) -> Option<Target> {
        while self.active < MAX_ACTIVE {
            let target = self.waiting.pop_front()?;
            if let Some(entry @ None) = self.wanted.get_mut(&target) {
                let (deadline, last_fault) = (Duration::MAX, Fault::Unanswered);
                *entry = Some(Backoff { deadline, is_extended: false, failures: 0, last_fault });
                self.active += 1;
                return Some(target);
            }
        }
        None
    }

    /// Only one that is under way.
    pub fn get(&mut self, target: Target) -> Option<&mut Backoff> {
        self.wanted.get_mut(&target)?.as_mut()
    }

    pub fn later_than(&self, deadline: Duration) -> Vec<Target> {
        let is_late =
            |backoff: &Option<Backoff>| backoff.as_ref().is_some_and(|it| it.deadline > deadline);
        self.wanted.iter().filter(|(_, it)| is_late(it)).map(|(&target, _)| target).collect()
    }
}
