//! Messages, puts, gets and atomics, on their way down. A tag is under 255, and `fetch` reads a
//! peer's modex entry, which may block.

use super::*;

impl<F: Fabric, C: Client> Transport<F, C> {
    /// Copies and sends a message unless it is too long or would have to wait, and says which.
    #[inline(always)]
    pub fn sendi(&self, to: &EndpointHandle<F>, tag: u8, parts: Parts<'_>) -> bool {
        let is_short = parts[0].len() | parts[1].len() <= MAX_BUDGET_BYTES;
        if is_short && let Some(fast_path) = to.fast_path.get() {
            let mut fast_path = fast_path.lock();
            if let Some(held) = fast_path.held() {
                // Leaving a frame in a send buffer to the next function keeps this one short.
                if !held.is_in_buffer() && held.push(tag, parts) {
                    return true;
                }
            } else if fast_path.post(self.epoch(), tag, parts) {
                self.end_post(fast_path);
                return true;
            }
        }
        cold_path();
        self.sendi_buffered(to, tag, parts[0], parts[1])
    }

    #[inline(never)]
    fn sendi_buffered(&self, to: &EndpointHandle<F>, tag: u8, header: &[u8], data: &[u8]) -> bool {
        let (parts, mut burst) = ([header, data], 0);
        if let Some(fast_path) = to.fast_path.get() {
            let mut fast_path = fast_path.lock();
            if can_coalesce(parts) {
                if fast_path.held().as_mut().is_some_and(|held| held.push(tag, parts)) {
                    return true;
                }
                burst = fast_path.count(self.epoch());
            }
            if fast_path.post_buffered((self.epoch(), burst), tag, parts) {
                self.end_post(fast_path);
                return true;
            }
        }
        self.sendi_slowly(to, tag, parts, burst)
    }

    /// A flush makes the queue pair take its budget back, and so hear of a refused post.
    #[inline(always)]
    fn end_post(&self, fast_path: Guard<'_, FastPath<F>>) {
        if fast_path.has_failed() {
            cold_path();
            drop(fast_path);
            self.flush();
        }
    }

    #[inline(never)]
    fn sendi_slowly(&self, to: &EndpointHandle<F>, tag: u8, parts: Parts<'_>, burst: u64) -> bool {
        let mut data = self.data.lock();
        let is_taken = bytes_in(parts)
            <= self.plan.config.max_message_bytes().max(piece::MAX_MESSAGE_BYTES)
            && data.try_send(to.id, tag, parts, burst);
        if data.btl().coalescer().holders() > 0 {
            self.has_more.store(true, Relaxed);
        }
        is_taken
    }

    /// Takes any message that the largest queue holds, or that can go in pieces. It is returned if
    /// it has gone and needs no callback, and otherwise comes back in a report.
    pub fn send(
        &self,
        to: &EndpointHandle<F>,
        tag: u8,
        message: C::Message,
        fetch: impl FnOnce(Name) -> Result<ModexEntry>,
    ) -> Option<C::Message> {
        if !self.sendi(to, tag, message.parts()) {
            self.queue(to, fetch, |endpoint, btl| endpoint.queue(btl, tag, message));
        } else if message.always_calls_back() {
            self.report(Report::Sent(message, Outcome::Done));
        } else {
            return Some(message);
        }
        None
    }

    /// Whether so much waits for a peer that later fragments should be held back.
    pub fn is_congested(&self, to: &EndpointHandle<F>) -> bool {
        self.data.lock().endpoint(to.id).is_congested()
    }

    /// Starts a put or a get if it can take the short path, and says whether it could.
    #[inline(always)]
    pub fn try_rma(
        &self,
        to: &EndpointHandle<F>,
        operation: &RmaOperation<F>,
        cookie: impl FnOnce() -> C::Cookie,
    ) -> bool {
        let Some(mut data) = self.data.try_lock() else { return false };
        // Each outcome lets go of the lock by itself, which is shorter.
        data.try_rma(to.id, operation, cookie).then(|| drop(data)).is_some()
    }

    /// Starts a put, a get or an atomic. Its cookie comes back in a report, exactly once.
    pub fn rma(
        &self,
        to: &EndpointHandle<F>,
        operation: RmaOperation<F>,
        cookie: C::Cookie,
        fetch: impl FnOnce(Name) -> Result<ModexEntry>,
    ) {
        let mut cookie = Some(cookie);
        self.try_rma(to, &operation, || cookie.take().expect("it is taken once"));
        if let Some(cookie) = cookie {
            self.queue(to, fetch, |endpoint, btl| endpoint.rma(btl, operation, cookie));
        }
    }

    /// Has a report come back from a later poll, like any other.
    pub fn report(&self, report: Report<C>) {
        self.data.lock().btl().report(report);
    }

    /// Gives an endpoint work, with nothing between that and the reading of its modex entry.
    fn queue(
        &self,
        to: &EndpointHandle<F>,
        fetch: impl FnOnce(Name) -> Result<ModexEntry>,
        work: impl FnOnce(&mut Endpoint<F, C>, &mut Btl<F, C>),
    ) {
        let (mut data, mut entry) = (self.data.lock(), None);
        if !data.endpoint(to.id).is_resolved() {
            drop(data);
            (entry, data) = (Some(fetch(to.name)), self.data.lock());
        }
        data.with_endpoint(to.id, |endpoint, btl| {
            entry.into_iter().for_each(|entry| endpoint.resolve(btl, entry));
            work(endpoint, btl);
        });
    }
}
