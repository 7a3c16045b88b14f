//! The helper thread's share: tasks, events and timers, and progress for an application that is
//! computing.

use std::{sync::Arc, time::Duration};

use super::cm::{ConnectionManager, Need, Timers};
use super::{Client, Fabric, Result, data_path::DataPath, endpoint::Task, plan::Plan};
use crate::lock::Lock;

/// While messages are held or stalled, they are moved on this often.
const TICK: Duration = Duration::from_millis(2);
/// Where the kernel runs the device, each tick takes a CPU from it. So there the interval doubles,
/// up to this, for as long as the application keeps polling and nothing is stalled.
const MAX_SYSTEM_CALL_TICK: Duration = Duration::from_millis(8);
/// The most steps of the connection manager's that one call takes. Each may block, and the clock is
/// read only between calls.
const STEPS_PER_CALL: usize = 8;
/// A helper that is called later than it asked by more than this has not been running.
const MAX_LATENESS: Duration = Duration::from_millis(50);
/// While closing, silent queue pairs are tested this many times within `close_timeout`.
const CLOSING_ROUNDS: u32 = 10;
/// How long a free list makes do after it has failed to grow.
const REGROW_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// With its interval, and the number of polls at its start.
    Tick(Duration, u64),
    /// With its interval.
    Keepalive(Duration),
    /// A rail and a class of its send buffers.
    Regrow(usize, usize),
}

/// The time for which the process has run. Timers leave out the rest.
#[derive(Default)]
struct RunningClock {
    stopped: Duration,
    /// When the last call asked for the next, by the caller's clock.
    due: Option<Duration>,
    /// Whether the last call made a verb that can block.
    may_have_blocked: bool,
}

impl RunningClock {
    /// A call that blocked on a dead host looks like a stop, and must still bring the deadline
    /// nearer, so up to a quarter of that is counted.
    fn read(&mut self, now: Duration, connect_timeout: Duration) -> Duration {
        let may_have_blocked = std::mem::take(&mut self.may_have_blocked);
        let counted = if may_have_blocked { connect_timeout / 4 } else { MAX_LATENESS };
        self.stopped += self.due.map_or(Duration::ZERO, |due| now.saturating_sub(due + counted));
        now - self.stopped
    }
}

pub struct Helper<F: Fabric, C: Client> {
    data: Arc<Lock<DataPath<F, C>>>,
    cm: ConnectionManager<F, C>,
    clock: RunningClock,
    timers: Timers<Timer>,
    keepalive_interval: Option<Duration>,
    /// Whether the fabric may have an event that nothing will announce again.
    has_events: bool,
}

impl<F: Fabric, C: Client> Helper<F, C> {
    pub fn new(fabric: F, plan: &Plan, data: &Arc<Lock<DataPath<F, C>>>) -> Result<Self> {
        let (cm, data) = (ConnectionManager::new(fabric, plan, data)?, Arc::clone(data));
        let keepalive_interval = plan.config.probe_interval;
        let (clock, timers, has_events) = Default::default();
        Ok(Self { data, cm, clock, timers, keepalive_interval, has_events })
    }

    pub fn serve(&mut self, now: Duration, may_have_events: bool, polls: u64) -> Option<Duration> {
        let now = self.clock.read(now, self.cm.timeout());
        self.timers.now = now;
        self.cm.advance(now, polls);
        if let (Some(interval), None) = (self.keepalive_interval, self.timers.next_deadline()) {
            self.timers.after(interval, Timer::Keepalive(interval));
        }
        self.has_events |= may_have_events;
        let mut steps = 0;
        loop {
            let task = self.data.lock().btl().next_task();
            if let Some(task) = task {
                self.perform(task, polls);
            } else if let Some(timer) = self.timers.pop_due() {
                self.fire(timer, polls);
            } else if steps < STEPS_PER_CALL && self.take_cm_step() {
                (steps, self.clock.may_have_blocked) = (steps + 1, true);
            } else if self.data.lock().btl().try_sleep(steps == STEPS_PER_CALL) {
                break;
            }
        }
        let deadlines = [self.timers.next_deadline(), self.cm.next_deadline()];
        self.clock.due = deadlines.into_iter().flatten().min().map(|it| it + self.clock.stopped);
        self.clock.due
    }

    /// Events come first, so that no deadline passes over an answer that is waiting.
    fn take_cm_step(&mut self) -> bool {
        self.has_events = self.has_events && self.cm.handle_next_event();
        self.has_events || self.cm.handle_timeout() || self.cm.start_next()
    }

    fn perform(&mut self, task: Task, polls: u64) {
        match task {
            Task::Review(endpoint) => self.cm.review(endpoint),
            Task::OfferRing(id) => self.cm.offer_ring(id),
            Task::GrowReceives(id) => self.cm.grow_receives(id),
            Task::PollServiceCqs => self.data.lock().poll_service_cqs(),
            Task::RailLost(rail, fault) => self.cm.lose_rail(rail, &fault),
            Task::Tick => self.timers.after(TICK, Timer::Tick(TICK, polls)),
            Task::Grow(rail, class) => {
                if self.cm.grow_free_list(rail, class, Need::Optional).is_err() {
                    self.data.lock().with_rail(rail, |rail| rail.free_list(class).let_grow(false));
                    self.timers.after(REGROW_PAUSE, Timer::Regrow(rail, class));
                }
            }
            Task::Close => {
                self.cm.close();
                let close_timeout = self.data.lock().btl().config().close_timeout;
                let interval = (close_timeout / CLOSING_ROUNDS).max(TICK);
                if self.keepalive_interval.replace(interval) != Some(interval) {
                    self.timers.after(interval, Timer::Keepalive(interval));
                }
            }
        }
    }

    fn fire(&mut self, timer: Timer, polls: u64) {
        let mut data = self.data.lock();
        match timer {
            Timer::Tick(last, earlier_polls) => {
                let was_needless = polls != earlier_polls && !data.btl().has_stalled();
                if data.tick() {
                    // The tick itself can have stalled an endpoint.
                    let is_needless = was_needless && !data.btl().has_stalled();
                    let may_double = is_needless && data.btl().config().posts_by_system_call;
                    let interval =
                        if may_double { MAX_SYSTEM_CALL_TICK.min(2 * last) } else { TICK };
                    self.timers.after(interval, Timer::Tick(interval, polls));
                }
            }
            Timer::Keepalive(interval) if self.keepalive_interval == Some(interval) => {
                data.keep_alive(interval);
                self.timers.after(interval, timer);
            }
            Timer::Regrow(rail, class) => {
                data.with_rail(rail, |it| it.free_list(class).let_grow(true))
            }
            Timer::Keepalive(_) => {}
        }
    }
}
