//! Tests the routes that roles have left, and sends those roles home once a route has worked a while.
//!
//! A test is a request that the peer always rejects. Either end may test, so their timers need not agree.

use super::*;

/// The pause after a test that has failed doubles from the first to the second.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(60);
const PAUSE_WHILE_GOOD: Duration = Duration::from_millis(2500);

/// An endpoint, and the rail of its route.
pub(super) type Home = (EndpointId, usize);

/// Each has either a timer or a request.
#[derive(Default)]
pub(super) struct Failback {
    pause: Duration,
    good_since: Option<Duration>,
}

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    pub(super) fn watch_home(&mut self, home: Home) {
        if let Entry::Vacant(entry) = self.failbacks.entry(home) {
            entry.insert(Failback::default());
            self.end_test(home, false);
        }
    }

    pub(super) fn test_home(&mut self, home @ (endpoint, rail): Home) {
        let Needs { routes, revivals, homes, .. } = self.needs_of(endpoint);
        let is_lost = self.data.lock().btl().check_not_lost(rail).is_err();
        let routes =
            routes.filter(|_| homes.contains(&rail) && !is_lost && !self.backoffs.is_closing);
        let Some((routes, route)) = routes.as_ref().and_then(|it| Some((it, *it.on_rail(rail)?)))
        else {
            self.failbacks.remove(&home);
            return;
        };
        if self.rails[rail].is_down {
            // That costs nothing to look at again.
            self.failbacks.insert(home, Failback::default());
            return self.end_test(home, false);
        }
        let wish = (endpoint, Role::Failback);
        let is_sent = self.find_room_to_request()
            && self.fabric.is_port_active(rail)
            && self.send_request(wish, (routes.token, route), revivals).is_ok();
        if !is_sent {
            self.end_test(home, false);
        }
    }

    pub(super) fn end_test(&mut self, home @ (endpoint, rail): Home, has_passed: bool) {
        let (now, it) = (self.timers.now, self.failbacks.entry(home).or_default());
        it.good_since = has_passed.then(|| it.good_since.unwrap_or(now));
        it.pause =
            if has_passed { PAUSE_WHILE_GOOD } else { (2 * it.pause).clamp(MIN_PAUSE, MAX_PAUSE) };
        self.timers.after(it.pause, Timer::Failback(home));
        let fail_back = |since| {
            self.data.lock().with_endpoint(endpoint, |it, btl| it.fail_back(btl, rail, now - since))
        };
        it.good_since.take_if(|&mut since| fail_back(since));
    }
}
