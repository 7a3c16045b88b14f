//! The account of the memory that the transport has pinned for itself.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct Pinned {
    bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
}

impl Pinned {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes.load(Relaxed)
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.peak_bytes.fetch_max(self.bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Charge { account: Arc::clone(self), bytes }
    }
}

/// Bytes that count as pinned until this is dropped.
pub struct Charge {
    account: Arc<Pinned>,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// Buffers that were registered together. Whoever keeps them keeps the charge.
pub struct Slab<B> {
    pub buffers: Vec<B>,
    pub charge: Charge,
}
