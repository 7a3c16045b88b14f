//! Keeps the queue pairs within `max_connections`, by evicting those that were used least recently.

use super::*;

/// How often to look again while a request waits for room.
const ROOM_PAUSE: Duration = Duration::from_millis(5);
/// A queue pair that has carried nothing yet is left for this long to whoever asked for it.
const GRACE: Duration = Duration::from_millis(100);
/// One whose peer has not confirmed it, which it may never do, is left for longer.
const CONNECTING_GRACE: Duration = Duration::from_secs(10);
/// An eviction that takes longer is not counted on.
const EVICTION_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Room {
    /// From then on some is kept free, so that few requests must wait.
    has_run_out: bool,
    has_timer: bool,
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    fn spare_connections(&self) -> usize {
        (self.plan.max_connections / 8).max(2)
    }

    /// Some is left for peers' requests, or all could be waiting for each other.
    pub(super) fn has_room_to_request(&self) -> bool {
        let max = self.plan.max_connections;
        self.connections.len() + self.spare_connections() / 2 < max
            && self.backoffs.requests.len() < max / 2
    }

    /// Whether a request waits for room.
    pub(super) fn is_crowded(&mut self) -> bool {
        self.backoffs.has_line() && !self.has_room_to_request()
    }

    /// This and the next say whether there is room, and make some if not.
    pub(super) fn find_room_to_request(&mut self) -> bool {
        self.has_room_to_request() || self.ask_for_room()
    }

    pub(super) fn find_room_to_accept(&mut self) -> bool {
        self.connections.len() < self.plan.max_connections || self.ask_for_room()
    }

    fn ask_for_room(&mut self) -> bool {
        self.room.has_run_out = true;
        if !mem::replace(&mut self.room.has_timer, true) {
            self.timers.after(ROOM_PAUSE, Timer::Room);
            self.keep_room();
        }
        false
    }

    /// Whoever is first in line then asks again.
    pub(super) fn end_room_pause(&mut self) {
        self.room.has_timer = false;
    }

    pub(super) fn keep_room(&mut self) {
        if !self.room.has_run_out {
            return;
        }
        let (now, spare) = (self.timers.now, self.spare_connections());
        let is_leaving = |it: &&Connection<F>| {
            it.is_stopped || it.evicted.is_some_and(|since| now < since + EVICTION_TIME)
        };
        let staying = self.connections.len() - self.connections.values().filter(is_leaving).count();
        // They are chosen several at a time, since that takes a look at every one.
        if staying + spare / 2 < self.plan.max_connections {
            return;
        }
        let mut candidates = Vec::new();
        for it in self.connections.values_mut().filter(|it| it.qp.is_none() && !it.is_stopped) {
            let Some((uses, is_connecting)) =
                self.data.lock().with_endpoint(it.id, |endpoint, btl| {
                    Some((endpoint.uses_of(btl, it.id)?, endpoint.qp(it.id)?.is_connecting()))
                })
            else {
                continue;
            };
            if mem::replace(&mut it.uses, uses) != uses {
                it.last_used = now;
            }
            let grace = if is_connecting {
                CONNECTING_GRACE
            } else if uses == 0 {
                GRACE
            } else {
                Duration::ZERO
            };
            candidates.extend((now >= it.last_used + grace).then_some((
                it.last_used,
                it.message.serial.get(),
                it.id,
            )));
        }
        candidates.sort_unstable();
        for (.., id) in candidates.into_iter().take(staying + spare - self.plan.max_connections) {
            self.connection(id).0.evicted = Some(now);
            self.with_endpoint(id, |endpoint, btl| {
                btl.counters().evictions += u64::from(endpoint.evict(btl, id))
            });
        }
    }
}
