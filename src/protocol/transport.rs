//! The entry points. Any thread may call any of them, from inside a callback too.
//!
//! There are three kinds of lock, always taken in this order: the helper thread's, the data path's,
//! and each endpoint's fast path. Reassembly has a fourth, which is held alone. None is held across
//! a call to the layer above, and only the first across a verb that can block.

mod progress;
mod send;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{hint::cold_path, sync::Arc, time::Duration};

use super::{data_path::*, endpoint::*, helper::Helper, plan::Plan, reassembly::Reassembly};
use super::{qp::FastPath, qp::MAX_BUDGET_BYTES, wire::*, *};
use crate::lock::{Guard, Lock};

type Locked<'a, F, C> = Guard<'a, DataPath<F, C>>;

pub struct Transport<F: Fabric, C: Client> {
    data: Arc<Lock<DataPath<F, C>>>,
    helper: Lock<Helper<F, C>>,
    /// Changes with every poll and every event. A burst is the sends between two changes.
    epoch: AtomicU64,
    /// Whether a poll must take the lock again after its up-call, as when that has held a frame.
    has_more: AtomicBool,
    readers: Arc<Readers>,
    reassembly: Lock<Reassembly>,
    plan: Plan,
    modex_entry: ModexEntry,
    rails: Vec<Capabilities>,
}

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Sets up the first rail, so that a host that cannot work fails here. `token` is random.
    pub fn new(fabric: F, config: &Config, name: Name, token: u64) -> Result<Self> {
        let (plan, rails) = (Plan::fit(config, fabric.rails())?, fabric.rails().to_vec());
        let btl = Btl::new(&fabric, &plan.config, plan.slots, name, token);
        let (readers, modex_entry) = (Readers::new(), btl.modex_entry().clone());
        let data = Arc::new(Lock::new(DataPath::new(btl, Arc::clone(&readers))));
        let helper = Lock::new(Helper::new(fabric, &plan, &data)?);
        let (epoch, has_more) = (AtomicU64::new(1), AtomicBool::new(false));
        let reassembly = Lock::default();
        Ok(Self { data, helper, epoch, has_more, readers, reassembly, plan, modex_entry, rails })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// What to publish.
    pub fn modex_entry(&self) -> &ModexEntry {
        &self.modex_entry
    }

    pub fn rails(&self) -> &[Capabilities] {
        &self.rails
    }

    /// Checks that a process can be reached. Connects nothing, and keeps the entry only in place of
    /// an older one. A lost peer gets another chance if it was released or has started again.
    pub fn add_endpoint(&self, name: Name, it: &ModexEntry) -> Result<Handle<F>> {
        self.data.lock().add_endpoint(name, it)
    }

    /// This process, which reaches itself as it does any other.
    pub fn own_endpoint(&self) -> Handle<F> {
        let name = self.data.lock().btl().name();
        self.data.lock().handle_of(name)
    }

    /// From now on, losing the peer is no error. Accepted sends still go.
    pub fn release_endpoint(&self, id: EndpointId) {
        self.data.lock().endpoint(id).release();
    }

    /// Fails a peer for sending a message that the layer above cannot take.
    pub fn reject(&self, id: EndpointId, error: WireError) {
        self.data.lock().with_endpoint(id, |endpoint, btl| endpoint.fail(btl, error.into(), 0));
    }

    /// Answers a report that a peer is being recovered. `fetch` reads its modex entry, if this process
    /// has only ever received from it.
    pub fn recover(
        &self,
        id: EndpointId,
        is_dead: bool,
        fetch: impl FnOnce() -> Result<ModexEntry>,
    ) {
        let needs_entry = !self.data.lock().endpoint(id).is_resolved() && !is_dead;
        let entry = needs_entry.then(fetch);
        self.data
            .lock()
            .with_endpoint(id, |endpoint, btl| endpoint.hear_of_peer(btl, entry, is_dead));
    }

    /// Does the helper thread's work, and says when to call again at the latest. Call it once at the
    /// start, and whenever the fabric wakes the helper or has an event. `now` never goes back.
    pub fn serve(&self, now: Duration, may_have_events: bool) -> Option<Duration> {
        self.helper.lock().serve(now, may_have_events, self.epoch())
    }

    /// Asks for a completion for every request in flight, after which every pool is whole again.
    #[inline(never)]
    pub fn flush(&self) {
        self.data.lock().flush();
    }

    /// Starts to send what was accepted and to disconnect. Nothing is reported as a failure now. A
    /// peer is waited for as long as its device answers, so the caller must go on polling: that
    /// frees the buffers for which another closing process may be waiting.
    pub fn close(&self) {
        self.data.lock().close();
    }

    /// Whether every peer has everything, or is gone.
    pub fn is_closed(&self) -> bool {
        !self.data.lock().btl().has_connections()
    }

    /// What the user must be told of. The helper is woken for each.
    pub fn take_losses(&self) -> Vec<Loss> {
        self.data.lock().btl().take_losses()
    }

    /// The same.
    pub fn take_news(&self) -> Vec<RailNews> {
        self.data.lock().btl().take_news()
    }

    pub fn counters(&self) -> Counters {
        self.data.lock().counters()
    }

    /// The bytes that puts and gets have moved over a rail.
    pub fn rma_bytes(&self, rail: usize) -> u64 {
        self.data.lock().btl().rma_bytes(rail)
    }

    pub fn has_unfinished_rma(&self) -> bool {
        self.data.lock().has_unfinished_rma()
    }

    /// The stall report's lines.
    pub fn describe(&self) -> Vec<String> {
        self.data.lock().describe()
    }
}
