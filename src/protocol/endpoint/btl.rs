//! What endpoints share: the rails below them, and the queues by which they ask for attention.

mod coalescer;
mod news;
mod reports;
mod rings;
mod scheduling;
mod slots;

use self::news::News;
pub use self::{coalescer::*, reports::*, rings::*, scheduling::*, slots::*};
use super::*;

#[derive_where(Default)]
pub struct Btl<F: Fabric, C: Client> {
    /// Each comes before its buffers are given back.
    frames: VecDeque<Arrival<F::Buffer>>,
    rings: Rings<F>,
    rails: Vec<Rail<F>>,
    config: Config,
    name: Name,
    modex_entry: ModexEntry,
    capabilities: Vec<Capabilities>,
    counters: Counters,
    rma_bytes: [u64; MAX_RAILS],
    coalescer: Coalescer,
    /// Of the last message that went in pieces. It starts at random, so that a process which starts
    /// again never completes a message that it had left unfinished.
    piece_number: u32,
    slots: Slots<F, C::Cookie>,
    reports: VecDeque<Report<C>>,
    losses: Vec<Loss>,
    news: News,
    schedule: Schedule,
    /// Queue pairs that are wanted or have not been stopped.
    connections: usize,
    is_closing: bool,
    uses_software_atomics: bool,
    host: Option<F::Host>,
}

impl<F: Fabric, C: Client> Btl<F, C> {
    pub fn new(fabric: &F, config: &Config, slots: usize, name: Name, token: u64) -> Self {
        let (capabilities, config) = (fabric.rails().to_vec(), config.clone());
        let ports: Vec<Port> = capabilities.iter().map(|rail| rail.port).collect();
        // Two devices' atomics are not atomic with each other, and not every peer may reach any one.
        let has_atomics = |it: &Capabilities| it.atomics && it.port.device == ports[0].device;
        let prefers_cpu = config.software_atomics.unwrap_or(config.recovery_timeout.is_some());
        let modex_entry = ModexEntry {
            token,
            software_atomics: prefers_cpu || !capabilities.iter().all(has_atomics),
            queue_bytes: config.queues.iter().map(|queue| queue.message_bytes as u32).collect(),
            ports,
        };
        let rails = capabilities.iter().map(|_| Rail::new(&config)).collect();
        let (host, slots) = (Some(fabric.host()), Slots::new(slots));
        let empty = Self { piece_number: token as u32, ..Self::default() };
        Self { rails, config, name, modex_entry, capabilities, slots, host, ..empty }
    }

    pub fn host(&self) -> &F::Host {
        self.host.as_ref().expect("it is set from the start")
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn name(&self) -> Name {
        self.name
    }

    pub fn modex_entry(&self) -> &ModexEntry {
        &self.modex_entry
    }

    pub fn has_atomics(&self, rail: usize) -> bool {
        self.capabilities[rail].atomics
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }

    pub fn rails(&mut self) -> &mut [Rail<F>] {
        &mut self.rails
    }

    pub fn check_not_lost(&self, rail: usize) -> Result<()> {
        self.rails[rail].check_not_lost()
    }

    pub fn rail(&mut self, of: QpId) -> &mut Rail<F> {
        &mut self.rails[of.rail()]
    }

    /// Without those of budgets that have not been taken back.
    fn messages_sent(&self) -> u64 {
        self.rails.iter().map(Rail::messages_sent).sum()
    }

    /// Whether a queue pair that was accepted, and never confirmed, may be closed. The peer may be using
    /// it all the same, and must be able to recover.
    pub fn may_drop_reply(&self, id: QpId) -> bool {
        self.config.recovery_timeout.is_some()
            && (!id.is_rma() || self.modex_entry.software_atomics)
    }

    pub fn note_software_atomic(&mut self) {
        if !mem::replace(&mut self.uses_software_atomics, true) {
            self.add_task(Task::PollServiceCqs);
        }
    }

    pub fn uses_software_atomics(&self) -> bool {
        self.uses_software_atomics
    }

    pub fn next_piece_number(&mut self) -> u32 {
        self.piece_number = self.piece_number.wrapping_add(1);
        self.piece_number
    }

    /// The bytes that puts and gets have moved over a rail.
    pub fn rma_bytes(&self, rail: usize) -> u64 {
        self.rma_bytes[rail]
    }

    pub fn add_rma_bytes(&mut self, of: QpId, bytes: usize) {
        self.rma_bytes[of.rail()] += bytes as u64;
    }

    pub fn add_connection(&mut self) {
        self.connections += 1;
    }

    pub fn remove_connection(&mut self) {
        self.connections -= 1;
    }

    pub fn has_connections(&self) -> bool {
        self.connections > 0
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// A failure that has yet to go up is now only a loss.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.losses.extend(self.reports.iter().filter_map(|report| match report {
            Report::Failure(failure) => failure.loss.clone(),
            _ => None,
        }));
        self.add_task(Task::Close);
    }

    /// One line for each rail.
    pub fn describe_rails(&self) -> impl Iterator<Item = String> {
        let rails = self.capabilities.iter().zip(&self.rails);
        rails.map(|(it, rail)| format!("{}: {}", it.name, rail.describe()))
    }
}
