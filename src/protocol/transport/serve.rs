//! The helper thread's share: events, timers, and progress for an application that is computing.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::Transport;
use crate::protocol::batch::Client;
use crate::protocol::config::Config;
use crate::protocol::fabric::{Fabric, Signal};
use crate::protocol::fault::Fault;
use crate::protocol::lane::{Chore, Lane, LaneId, Role};
use crate::protocol::peer::PeerId;
use crate::protocol::send_queue::Purpose;

/// While messages are held or waiting, the helper moves them on this often.
const TICK: Duration = Duration::from_millis(2);

/// The ticks go on for this long after the last such message, so that only the first burst after a
/// quiet spell pays a system call to wake the helper.
const ATTENTION_SPAN: Duration = Duration::from_millis(250);

/// The most signals, and the most dials, that one call handles. Each may cost an adapter's firmware
/// a millisecond, and the application waits for the lock meanwhile.
const STEPS_PER_CALL: usize = 4;

/// A helper that is called later than it asked by more than this has not been running.
const MAX_LATENESS: Duration = Duration::from_millis(50);

/// While closing, silent lanes are probed this many times within `close_timeout`.
const CLOSING_ROUNDS: u32 = 10;

/// A timer that has lost its purpose does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Tick,
    Probe,
    /// Takes over from `Probe`.
    Closing,
    Repeat(LaneId),
    Bury(LaneId),
    Redial(PeerId, Role),
    GiveUp(PeerId, Role),
    Regrow {
        rail: usize,
        class: usize,
    },
}

pub(super) struct Helper {
    timers: BinaryHeap<Reverse<(Duration, Timer)>>,
    /// Delays that start when the time is next known.
    unstarted: Vec<(Duration, Timer)>,
    /// Whether it is serving, or has been woken to.
    is_awake: bool,
    /// Whether the last call left signals or dials, which no new event may announce.
    is_behind: bool,
    /// Whether it is ticking.
    is_attentive: bool,
    /// Whether anything has been held or has stalled since the last tick.
    was_needed: bool,
    last_needed: Duration,
    /// When the last call asked for the next, by the caller's clock.
    due: Option<Duration>,
    /// Whether the last call took a step of a handshake, which can block in the kernel.
    may_have_blocked: bool,
    /// The time for which the process has not run. Timers leave it out.
    stopped: Duration,
}

impl Helper {
    pub fn new(config: &Config) -> Self {
        Self {
            timers: BinaryHeap::new(),
            unstarted: config.probe_interval.iter().map(|&delay| (delay, Timer::Probe)).collect(),
            is_awake: false,
            is_behind: false,
            is_attentive: false,
            was_needed: false,
            last_needed: Duration::ZERO,
            due: None,
            may_have_blocked: false,
            stopped: Duration::ZERO,
        }
    }

    /// The time for which the process has run. A call that blocked on a dead host looks like a
    /// stop, and must still bring the deadline nearer, so up to a quarter of that is counted.
    fn running_time(&mut self, now: Duration, dial_timeout: Duration) -> Duration {
        let may_have_blocked = std::mem::take(&mut self.may_have_blocked);
        let counted = if may_have_blocked { dial_timeout / 4 } else { MAX_LATENESS };
        if let Some(due) = self.due {
            self.stopped += now.saturating_sub(due + counted);
        }
        now - self.stopped
    }
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Does the helper thread's work, and says when to call again at the latest. Call it once at the
    /// start, and whenever the fabric wakes the helper or has a signal. `now` never goes back.
    pub fn serve(&mut self, now: Duration, may_have_signals: bool) -> Option<Duration> {
        self.helper.is_awake = true;
        let now = self.helper.running_time(now, self.dial_timeout());
        let (mut signals, mut dials) = (0, 0);
        while (may_have_signals || self.helper.is_behind)
            && signals < STEPS_PER_CALL
            && let Some(signal) = self.fabric.next_signal()
        {
            self.handle_signal(signal);
            signals += 1;
        }
        loop {
            self.settle();
            let helper = &mut self.helper;
            let started =
                helper.unstarted.drain(..).map(|(delay, timer)| Reverse((now + delay, timer)));
            helper.timers.extend(started);
            if let Some(&Reverse((_, timer))) = helper.timers.peek().filter(|next| next.0.0 <= now)
            {
                helper.timers.pop();
                self.fire(timer, now);
            } else if dials < STEPS_PER_CALL && self.start_next_dial(now) {
                dials += 1;
            } else {
                break;
            }
        }
        self.helper.is_awake = false;
        self.helper.is_behind = signals.max(dials) == STEPS_PER_CALL;
        if self.helper.is_behind {
            self.wake_helper();
        }
        self.helper.may_have_blocked |= signals + dials > 0;
        self.helper.due = self.helper.timers.peek().map(|next| next.0.0 + self.helper.stopped);
        self.helper.due
    }

    pub(super) fn wake_helper(&mut self) {
        if !std::mem::replace(&mut self.helper.is_awake, true) {
            self.fabric.wake_helper();
        }
    }

    pub(super) fn after(&mut self, delay: Duration, timer: Timer) {
        self.helper.unstarted.push((delay, timer));
        self.wake_helper();
    }

    /// Something now waits that must move on even if the application makes no further call.
    #[inline]
    pub(super) fn keep_helper_attentive(&mut self) {
        self.helper.was_needed = true;
        if !self.helper.is_attentive {
            self.helper.is_attentive = true;
            self.after(TICK, Timer::Tick);
        }
    }

    fn handle_signal(&mut self, signal: Signal<F>) {
        match signal {
            Signal::Handshake { rail, caller, bytes } => self.hear(rail, caller, &bytes),
            Signal::Established { tag } => self.hear_confirmation(LaneId(tag)),
            Signal::Disconnected { tag } => self.suspect(LaneId(tag), Fault::Disconnected),
            Signal::Broken { tag, fault } => self.suspect(LaneId(tag), fault),
            Signal::Drained { tag } => self.hear_drained(LaneId(tag)),
            Signal::Service { rail } => self.drain(rail),
            Signal::RailLost { rail, fault } => self.lose_rail(rail, fault),
        }
        self.settle();
    }

    fn fire(&mut self, timer: Timer, now: Duration) {
        self.helper.may_have_blocked |= matches!(timer, Timer::Repeat(_) | Timer::Redial(..));
        match timer {
            Timer::Tick => self.tick(now),
            Timer::Regrow { rail, class } => self.rails[rail].pool.resume_growing(class),
            Timer::Probe => {
                if let Some(interval) = self.plan.config.probe_interval.filter(|_| !self.is_closing)
                {
                    self.probe_silent_lanes(interval, timer);
                }
            }
            Timer::Closing => {
                self.shorten_deadlines(now);
                let interval = self.plan.config.close_timeout / CLOSING_ROUNDS;
                self.probe_silent_lanes(interval.max(TICK), timer);
            }
            Timer::Repeat(lane) => self.repeat_step(lane),
            Timer::Bury(lane) => self.bury(lane),
            Timer::Redial(peer, role) => self.attempt(peer, role),
            Timer::GiveUp(peer, role) => self.check_deadline(peer, role, now),
        }
    }

    /// What arrives meanwhile waits in the batch for the application's next progress call.
    fn tick(&mut self, now: Duration) {
        self.advance();
        if self.stalled_peers > 0 {
            (0..self.rails.len()).for_each(|rail| self.drain(rail));
        }
        if std::mem::take(&mut self.helper.was_needed) || self.stalled_peers > 0 {
            self.helper.last_needed = now;
        }
        self.helper.is_attentive = now < self.helper.last_needed + ATTENTION_SPAN;
        if self.helper.is_attentive {
            self.after(TICK, Timer::Tick);
        }
    }

    /// Has `close_timeout` bound the wait for each peer that is silent.
    pub(super) fn watch_closing(&mut self) {
        self.after(self.plan.config.close_timeout / CLOSING_ROUNDS, Timer::Closing);
    }

    fn probe_silent_lanes(&mut self, interval: Duration, next_round: Timer) {
        self.after(interval, next_round);
        (0..self.rails.len()).for_each(|rail| self.drain(rail));
        let is_watched = |lane: &&Lane<F>| lane.can_send() && self.is_watched(lane);
        let watched: Vec<LaneId> = self.lanes.iter().filter(is_watched).map(|l| l.id).collect();
        watched.into_iter().for_each(|id| self.probe_if_silent(id, interval));
    }

    fn is_watched(&self, lane: &Lane<F>) -> bool {
        let has_work = lane.is_owed_a_completion() || !lane.awaited.is_empty();
        lane.role.is_messages()
            || self.is_closing
            || (has_work && self.rails[lane.rail].is_iwarp)
            || self.lacks_witness(lane.peer)
    }

    /// A read is answered by the peer's device, so a peer that is computing or stopped passes.
    /// InfiniBand and RoCE time a lost read out themselves; iWARP leaves it to TCP, which takes a
    /// quarter of an hour. `interval` has passed since the last call.
    pub(super) fn probe_if_silent(&mut self, id: LaneId, interval: Duration) {
        let (config, lane) = (&self.plan.config, &mut self.lanes[id]);
        let timeout = if self.is_closing { config.close_timeout } else { config.connect_timeout };
        if std::mem::take(&mut lane.was_heard) {
            lane.waited = Duration::ZERO;
        } else if !lane.is_probing {
            (lane.is_probing, lane.waited) = (true, Duration::ZERO);
            self.counters.probes += 1;
            self.add_chore(id, Chore::Read(Purpose::Probe));
        } else if self.rails[lane.rail].is_iwarp && lane.is_owed_a_completion() {
            // With no completion owed, the probe is only waiting for a slot that others hold.
            lane.waited += interval;
            if lane.waited >= timeout {
                self.suspect(id, Fault::Silent);
            }
        }
    }

    /// Whether work waits on a peer that no message lane vouches for. Such a lane is the better
    /// witness, since a probe waits behind its lane's transfers, but its own may lack a slot.
    fn lacks_witness(&self, peer: PeerId) -> bool {
        let vouches = |&id: &LaneId| {
            let lane = &self.lanes[id];
            lane.role.is_messages() && lane.can_send() && !lane.is_probing
        };
        let link = self.peers.link(peer).filter(|link| link.is_busy());
        link.is_some_and(|link| !link.lanes.iter().any(vouches))
    }
}
