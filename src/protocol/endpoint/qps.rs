//! An endpoint's queue pairs, from their handshake until they are destroyed.

use crate::protocol::fabric::Fabric;
use crate::protocol::ids::QpId;
use crate::protocol::qp::{Blocked, Qp, Role};

/// Why an endpoint cannot post now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Qp(Blocked),
    Connection(Role),
}

impl From<Blocked> for Wait {
    fn from(blocked: Blocked) -> Self {
        Self::Qp(blocked)
    }
}

/// Each is with the role in which the endpoint sends on it. One that is closing has none, and nor
/// has the passive end of a process's connection to itself.
pub struct Qps<F: Fabric>(Vec<(Option<Role>, Qp<F>)>);

impl<F: Fabric> Qps<F> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add(&mut self, qp: Qp<F>, is_for_sending: bool) {
        self.0.reserve_exact(1);
        self.0.push((is_for_sending.then_some(qp.role()), qp));
    }

    pub fn stop_sending_on(&mut self, id: QpId) {
        self.0.iter_mut().filter(|(_, qp)| qp.id() == id).for_each(|(role, _)| *role = None);
    }

    pub fn remove(&mut self, id: QpId) -> Option<Qp<F>> {
        Some(self.0.remove(self.0.iter().position(|(_, qp)| qp.id() == id)?).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Qp<F>> {
        self.0.iter().map(|(_, qp)| qp)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Qp<F>> {
        self.0.iter_mut().map(|(_, qp)| qp)
    }

    pub fn live(&self) -> impl Iterator<Item = &Qp<F>> {
        self.iter().filter(|qp| qp.is_live())
    }

    pub fn live_ids(&self, is_chosen: impl Fn(&Qp<F>) -> bool) -> Vec<QpId> {
        self.live().filter(|qp| is_chosen(qp)).map(Qp::id).collect()
    }

    #[inline(always)]
    pub fn get(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.iter_mut().find(|qp| qp.id() == id)
    }

    #[inline(always)]
    pub fn get_live(&mut self, id: QpId) -> Option<&mut Qp<F>> {
        self.get(id).filter(|qp| qp.is_live())
    }

    #[inline(always)]
    pub fn in_role(&mut self, role: Role) -> Option<&mut Qp<F>> {
        self.0.iter_mut().find(|(other, _)| *other == Some(role)).map(|(_, qp)| qp)
    }

    #[inline(always)]
    pub fn open(&mut self, role: Role) -> Result<&mut Qp<F>, Wait> {
        self.in_role(role).filter(|qp| qp.can_send()).ok_or(Wait::Connection(role))
    }
}
