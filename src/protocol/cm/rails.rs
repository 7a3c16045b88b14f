//! What happens to a whole rail: its port goes down, or its device is lost.

use super::*;

/// A port that is down for less than this is left to the device's retries.
const PORT_PATIENCE: Duration = Duration::from_millis(100);

impl<F: Fabric, C: Client> ConnectionManager<F, C> {
    pub(super) fn note_port_change(&mut self, rail: usize) {
        self.timers.after(PORT_PATIENCE, Timer::Port(rail));
    }

    fn is_up(&mut self, rail: usize) -> bool {
        let is_lost = self.data.lock().btl().check_not_lost(rail).is_err();
        !is_lost && self.fabric.is_port_active(rail)
    }

    /// With no other port to go to, the device goes on retrying, since the link may be back in time.
    pub(super) fn check_port(&mut self, rail: usize) {
        self.rails[rail].is_down = !self.is_up(rail);
        let may_move = self.rails[rail].is_down && self.plan.config.recovery_timeout.is_some();
        if may_move
            && (0..self.fabric.rails().len()).any(|other| other != rail && self.is_up(other))
        {
            let has_choice = |id: &QpId| self.data.lock().endpoint(id.endpoint()).has_other_route();
            let moved: Vec<QpId> = self.connections_on(rail).filter(has_choice).collect();
            moved.into_iter().for_each(|id| self.fail(id, Fault::PortDown));
        }
    }

    fn connections_on(&self, rail: usize) -> impl Iterator<Item = QpId> {
        self.connections.keys().copied().filter(move |id| id.rail() == rail)
    }

    pub fn lose_rail(&mut self, rail: usize, fault: &Fault) {
        let lost: Vec<QpId> = self.connections_on(rail).collect();
        lost.into_iter().for_each(|id| self.fail(id, fault.clone()));
        self.rails[rail].is_lost = true;
        self.release_if_lost(rail);
    }

    /// The kernel removes a device only when every process has let go of it.
    pub(super) fn release_if_lost(&mut self, rail: usize) {
        if !self.rails[rail].is_lost || self.connections_on(rail).next().is_some() {
            return;
        }
        self.rails[rail] = Stock::default();
        self.count_pinned_bytes();
        let resources = self.data.lock().take_rail(rail);
        drop(resources);
        self.fabric.release_rail(rail);
    }
}
