//! An endpoint's queue pairs, from their handshake until they are destroyed.

use super::*;

/// Each is with the role in which the endpoint sends on it. One that is closing or was evicted has none,
/// and nor has the passive end of a process's connection to itself.
#[derive_where(Default)]
pub struct Qps<F: Fabric>(Vec<(Option<Role>, Qp<F>)>);

impl<F: Fabric> Qps<F> {
    pub fn add(&mut self, role: Option<Role>, qp: Qp<F>) {
        self.0.reserve_exact(1);
        self.0.push((role, qp));
    }

    pub fn remove(&mut self, id: QpId) -> Option<Qp<F>> {
        Some(self.0.extract_if(.., |(_, qp)| qp.id() == id).next()?.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Qp<F>> {
        self.0.iter().map(|(_, qp)| qp)
    }

    pub fn live(&mut self) -> impl Iterator<Item = &mut Qp<F>> {
        self.0.iter_mut().map(|(_, qp)| qp).filter(|qp| qp.is_live())
    }

    pub fn live_ids(&self, is_chosen: impl Fn(&Qp<F>) -> bool) -> Vec<QpId> {
        self.iter().filter(|qp| qp.is_live() && is_chosen(qp)).map(Qp::id).collect()
    }

    pub fn get(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.0.iter_mut().map(|(_, qp)| qp).find(|qp| qp.id() == id)
    }

    pub fn get_live(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.get(id).filter(|qp| qp.is_live())
    }

    pub fn in_role(&mut self, role: Role) -> Option<&mut Qp<F>> {
        self.0.iter_mut().find(|(other, _)| *other == Some(role)).map(|(_, qp)| qp)
    }

    pub fn leave_role(&mut self, id: QpId) {
        self.0.iter_mut().filter(|(_, qp)| qp.id() == id).for_each(|(role, _)| *role = None);
    }

    pub fn open(&mut self, role: Role) -> Result<&mut Qp<F>, Wait> {
        self.in_role(role).filter(|qp| qp.can_send()).ok_or(Wait::Connection(role))
    }

    pub fn messages_sent(&mut self) -> u64 {
        self.live().map(|qp| qp.messages_sent()).sum()
    }

    pub fn take_back_budgets(&mut self, rails: &mut [Rail<F>]) {
        self.live().for_each(|qp| qp.take_back_budget(&mut rails[qp.id().rail()]));
    }
}
