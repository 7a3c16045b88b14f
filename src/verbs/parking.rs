//! Keeps queue pairs that never connected, for a driver on which ending one harms the others.
//!
//! Such a queue pair is left as it was made, neither stopped nor destroyed. It has had no receives,
//! so it has no memory to touch and nothing to complete.

use std::collections::VecDeque;
use std::sync::Arc;

use super::queue_pair::OwnedQp;
use crate::lock::Lock;

/// A connection loses at most one crossing of requests, so only a very large job or endless
/// retrying gets this far. Each costs the driver some tens of KiB.
const MAX_PARKED: usize = 1024;

/// The parked queue pairs, oldest first. They are destroyed with the last handle.
#[derive(Clone, Default)]
pub struct Parked(Arc<Lock<VecDeque<Arc<OwnedQp>>>>);

impl Parked {
    pub fn park(&self, queue_pair: &Arc<OwnedQp>) {
        if self.len() == MAX_PARKED {
            self.release_oldest();
        }
        self.0.lock().push_back(Arc::clone(queue_pair));
    }

    pub fn release_oldest(&self) {
        self.0.lock().pop_front();
    }

    pub fn len(&self) -> usize {
        self.0.lock().len()
    }
}
