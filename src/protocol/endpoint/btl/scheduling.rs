//! Which endpoints are to run, and what the helper thread is to do.

use super::*;

/// Work for the helper thread.
pub enum Task {
    /// An endpoint wants other connections than it has.
    Review(EndpointId),
    /// A rail and a class of its send buffers.
    Grow(usize, usize),
    OfferRing(QpId),
    GrowReceives(QpId),
    /// Software atomics are in use, so progress should not leave them to this thread.
    PollServiceCqs,
    RailLost(usize, Fault),
    /// Something is held or stalled, and must move on even if the application makes no call.
    Tick,
    Close,
}

#[derive(Default)]
pub(super) struct Schedule {
    /// Endpoints that may be able to post something.
    runnable: VecDeque<EndpointId>,
    /// Endpoints that are run at the next tick.
    ticked: Vec<EndpointId>,
    /// Endpoints that wait for a completion, a credit or a connection.
    stalled: usize,
    /// Whether any has since the last tick.
    has_stalled: bool,
    tasks: VecDeque<Task>,
    is_helper_awake: bool,
    is_ticking: bool,
    /// Whether another tick has been asked for since the last.
    wants_tick: bool,
}

/// An endpoint's places in the schedule, so that it takes each only once.
#[derive(Default)]
pub struct Scheduled {
    is_runnable: bool,
    is_stalled: bool,
    awaits_tick: bool,
}

impl Scheduled {
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    pub fn note_tick(&mut self) {
        self.awaits_tick = false;
    }
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn schedule(&mut self, id: EndpointId, scheduled: &mut Scheduled) {
        if !mem::replace(&mut scheduled.is_runnable, true) {
            self.schedule.runnable.push_back(id);
        }
    }

    /// Whether an endpoint can run, or a rail has a waiter or a notice.
    #[inline(always)]
    pub fn has_pending(&self) -> bool {
        !self.schedule.runnable.is_empty() || self.rails.iter().any(Rail::needs_attention)
    }

    pub fn next_runnable(&mut self) -> Option<EndpointId> {
        self.schedule.runnable.pop_front()
    }

    pub fn start_run(&mut self, scheduled: &mut Scheduled) {
        scheduled.is_runnable = false;
        self.schedule.stalled -= usize::from(mem::take(&mut scheduled.is_stalled));
    }

    /// The helper thread ticks for as long as any endpoint is stalled.
    pub fn stall(&mut self, id: EndpointId, scheduled: &mut Scheduled, wait: Wait) {
        self.ask_for_tick();
        self.schedule.has_stalled = true;
        self.schedule.stalled += usize::from(!mem::replace(&mut scheduled.is_stalled, true));
        self.counters.credit_stalls += u64::from(wait == Wait::Credit);
        if wait == Wait::Tick && !mem::replace(&mut scheduled.awaits_tick, true) {
            self.schedule.ticked.push(id);
        }
    }

    pub fn stalled(&self) -> usize {
        self.schedule.stalled
    }

    /// Whether an endpoint has been stalled since the last tick, even if none is now.
    pub fn has_stalled(&self) -> bool {
        self.schedule.has_stalled
    }

    pub fn add_task(&mut self, task: Task) {
        self.schedule.tasks.push_back(task);
        self.wake_helper();
    }

    /// Only the first call after its sleep costs a system call.
    pub fn wake_helper(&mut self) {
        if !mem::replace(&mut self.schedule.is_helper_awake, true) {
            self.host().wake_helper();
        }
    }

    pub fn next_task(&mut self) -> Option<Task> {
        self.schedule.is_helper_awake = true;
        self.schedule.tasks.pop_front()
    }

    /// Says whether the helper thread may sleep. If it `has_more` to do, the sleep ends at once.
    pub fn try_sleep(&mut self, has_more: bool) -> bool {
        self.schedule.is_helper_awake = false;
        if has_more {
            self.wake_helper();
        }
        self.schedule.tasks.is_empty()
    }

    pub fn ask_for_tick(&mut self) {
        self.schedule.wants_tick = mem::replace(&mut self.schedule.is_ticking, true);
        if !self.schedule.wants_tick {
            self.add_task(Task::Tick);
        }
    }

    pub fn next_ticked(&mut self) -> Option<EndpointId> {
        self.schedule.ticked.pop()
    }

    /// Says whether there is to be another.
    pub fn end_tick(&mut self) -> bool {
        self.schedule.has_stalled = self.schedule.stalled > 0;
        self.schedule.is_ticking =
            mem::take(&mut self.schedule.wants_tick) || self.schedule.has_stalled;
        if !self.schedule.is_ticking {
            self.coalescer.judge_wake(self.messages_sent());
        }
        self.schedule.is_ticking
    }
}
