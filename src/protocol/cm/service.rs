//! Keeps the helper thread asleep while the application serves software atomics by itself.
//!
//! A wake costs several times what an atomic does, and often on the application's own core. So while
//! they come often and the application polls all the time, the service queues raise no event. The
//! helper then looks once in each period, which is the longest that an atomic can wait for it.

use super::*;

const PERIOD: Duration = Duration::from_millis(1);
/// In one period.
const MIN_EVENTS: u32 = 16;
const MIN_POLLS: u64 = 200;

/// What has happened since the period began.
#[derive(Default)]
pub(super) struct Service {
    is_muted: bool,
    since: Duration,
    events: u32,
    first_poll: u64,
    first_atomic: u64,
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    pub(super) fn serve_rail(&mut self, rail: usize) {
        self.data.lock().serve(Some(rail));
        self.service.events += 1;
        if !self.service.is_muted && self.timers.now >= self.service.since + PERIOD {
            self.end_service_period();
        }
    }

    pub(super) fn end_service_period(&mut self) {
        let Service { is_muted: was_muted, since, events, first_poll, first_atomic } = self.service;
        let (now, counters) = (self.timers.now, self.data.lock().btl().counters().clone());
        let atomics = counters.software_atomics + counters.atomics_served;
        let periods = ((now - since).as_nanos() / PERIOD.as_nanos()).max(1) as u64;
        let is_busy = if was_muted {
            atomics > first_atomic
        } else {
            u64::from(events) / periods >= MIN_EVENTS.into()
        };
        let is_muted = is_busy && (self.polls - first_poll) / periods >= MIN_POLLS;
        self.service = Service {
            is_muted,
            since: now,
            events: 0,
            first_poll: self.polls,
            first_atomic: atomics,
        };
        if is_muted != was_muted {
            self.fabric.mute_service(is_muted);
        }
        if is_muted {
            self.timers.after(PERIOD, Timer::Service);
        }
        // This comes after the queues are armed again, so that no completion falls between the two.
        if was_muted {
            self.data.lock().serve(None);
        }
    }
}
