//! How a peer is reached, as its modex entry says.

use super::*;

/// A local rail, and the peer's port that it is paired with.
#[derive(Clone, Copy)]
pub struct Route {
    pub rail: usize,
    /// The port's place in the modex entry, and so the place of its key in a registration handle.
    pub remote: usize,
    pub port: Port,
    /// Whether a connection has broken on it, so that the others are tried first.
    pub is_suspect: bool,
}

#[derive(Clone)]
pub struct Routes {
    pub token: u64,
    pub software_atomics: bool,
    /// In the same order at both ends. The first is the home of the messages.
    pub all: Vec<Route>,
    /// The one that atomics take. None if the peer's device does them and no port here can ask.
    pub(super) atomic: Option<usize>,
}

impl Routes {
    pub fn new<F: Fabric>(btl: &Btl<F, impl Client>, name: Name, it: &ModexEntry) -> Result<Self> {
        let &ModexEntry { token, software_atomics, ref ports, .. } = it;
        let pairs = pairing::pair((btl.name(), btl.modex_entry()), (name, it))?;
        let route = |&Pair { local, remote }| Route {
            rail: local,
            remote,
            port: ports[remote],
            is_suspect: false,
        };
        let can_ask = |pair: &Pair| software_atomics || btl.has_atomics(pair.local);
        let atomic = pairs.iter().position(can_ask);
        Ok(Self { token, software_atomics, all: pairs.iter().map(route).collect(), atomic })
    }

    pub fn on_rail(&self, rail: usize) -> Option<&Route> {
        self.all.iter().find(|route| route.rail == rail)
    }
}
