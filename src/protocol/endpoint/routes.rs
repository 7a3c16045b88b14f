//! How a peer is reached, as its modex entry says.

use super::context::{Client, Context};
use crate::protocol::fabric::Fabric;
use crate::protocol::fault::Fault;
use crate::protocol::pairing;
use crate::protocol::qp::Role;
use crate::protocol::wire::modex::{ModexEntry, Name, Port};

/// A local rail, and the peer's port that it is paired with.
#[derive(Clone, Copy)]
pub struct Route {
    pub rail: usize,
    /// The port's place in the modex entry, and so the place of its key in a registration handle.
    pub remote: usize,
    pub port: Port,
}

pub struct Routes {
    token: u64,
    software_atomics: bool,
    /// The first carries the messages.
    all: Vec<Route>,
    /// The one that atomics take. None if the peer's device does them and no port here can ask.
    atomic: Option<usize>,
}

impl Routes {
    pub fn new<F: Fabric, C: Client>(
        context: &Context<F, C>,
        name: Name,
        entry: &ModexEntry,
    ) -> Result<Self, Fault> {
        let pairs = pairing::pair((context.name, &context.modex_entry), (name, entry))?;
        let route = |&pairing::Pair { local, remote }| Route {
            rail: local,
            remote,
            port: entry.ports[remote],
        };
        let all: Vec<Route> = pairs.iter().map(route).collect();
        let ModexEntry { token, software_atomics, .. } = *entry;
        let atomic = all.iter().position(|it| software_atomics || context.has_atomics[it.rail]);
        Ok(Self { token, software_atomics, all, atomic })
    }

    pub fn token(&self) -> u64 {
        self.token
    }

    pub fn has_software_atomics(&self) -> bool {
        self.software_atomics
    }

    pub fn all(&self) -> &[Route] {
        &self.all
    }

    pub fn for_atomics(&self) -> Option<&Route> {
        Some(&self.all[self.atomic?])
    }

    pub fn on_rail(&self, rail: usize) -> Option<&Route> {
        self.all.iter().find(|route| route.rail == rail)
    }

    pub fn of(&self, role: Role) -> Option<&Route> {
        match role {
            Role::Messages { .. } => self.all.first(),
            Role::Rma { rail } => self.on_rail(rail.into()),
        }
    }

    /// The place of the route that `role` takes, if that route only adds bandwidth.
    pub fn extra(&self, role: Role) -> Option<usize> {
        let Role::Rma { rail } = role else { return None };
        let index = self.all.iter().position(|route| route.rail == usize::from(rail));
        index.filter(|&index| index > self.atomic.unwrap_or(0))
    }

    pub fn remove_extra(&mut self, index: usize) {
        self.all.remove(index);
    }
}
