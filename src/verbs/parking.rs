//! Keeps queue pairs that never connected, for a driver on which ending one harms the others.
//!
//! Such a queue pair is left as it was made, neither stopped nor destroyed. Its receives are held
//! back until it connects, so it has no memory to touch and nothing to complete.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdma_sys::ibv_sge;

use super::queue_pair::OwnedQp;

/// A lane loses at most one crossing of dials, so only a very large job or endless redialing gets
/// this far. Each costs the driver some tens of KiB.
const MAX_PARKED: usize = 1024;

/// The parked queue pairs, oldest first. They are destroyed with the last handle.
#[derive(Clone, Default)]
pub struct Parked(Arc<Mutex<VecDeque<Arc<OwnedQp>>>>);

impl Parked {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<OwnedQp>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn release_oldest(&self) {
        self.lock().pop_front();
    }

    pub fn len(&self) -> usize {
        self.lock().len()
    }
}

/// Goes with a queue pair until it connects.
pub struct Unconnected {
    /// Each receive's identifier and room.
    pub receives: RefCell<Vec<(u64, ibv_sge)>>,
    parked: Parked,
}

impl Unconnected {
    pub fn new(parked: &Parked) -> Self {
        Self { receives: RefCell::default(), parked: parked.clone() }
    }

    pub fn park(&self, queue_pair: &Arc<OwnedQp>) {
        let mut parked = self.parked.lock();
        if parked.len() == MAX_PARKED {
            parked.pop_front();
        }
        parked.push_back(Arc::clone(queue_pair));
    }
}
