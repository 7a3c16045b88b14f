//! `receive_queues`, in openib's syntax and with its defaults for omitted fields.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::value;
use crate::protocol::config::{
    MAX_QUEUE_DEPTH, MAX_QUEUES, MESSAGE_BYTES_RANGE, QueueSpec, Sharing,
};

const DEFAULT_DEPTH: usize = 256;

/// What a queue list should have been, as a phrase that completes "must be ...".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueueError {
    #[error("a list of 1 to {MAX_QUEUES} queues joined by ':', but it has {0}")]
    Count(usize),
    #[error(
        "a list of P,size,num[,low[,window[,reserve]]] or \
         S,size,num[,low[,max_sends[,initial[,limit]]]] joined by ':', but it has {0:?}"
    )]
    Shape(String),
    #[error("a list in which the {field} of {entry:?} is {expected}")]
    Field { entry: String, field: &'static str, expected: String },
}

/// The queues in ascending order of size. Of two with one size the later stays, because lists
/// often open with a `P` entry that only served openib's rdma_cm.
pub fn parse_receive_queues(text: &str) -> Result<Vec<QueueSpec>, QueueError> {
    let mut by_size = BTreeMap::new();
    for entry in text.split(':').map(str::trim).filter(|entry| !entry.is_empty()) {
        let queue = Entry::new(entry).queue()?;
        by_size.insert(queue.message_bytes, queue);
    }
    match by_size.len() {
        1..=MAX_QUEUES => Ok(by_size.into_values().collect()),
        count => Err(QueueError::Count(count)),
    }
}

/// The queues with every field spelt out, in a form that [`parse_receive_queues`] reads back.
pub fn receive_queues_text(queues: &[QueueSpec]) -> String {
    let entry = |queue: &QueueSpec| {
        let (kind, fourth, fifth) = match queue.sharing {
            Sharing::PerPeer { window, reserve } => ('P', window, reserve),
            Sharing::Shared { max_sends, initial } => ('S', max_sends, initial),
        };
        let low = queue.depth.saturating_sub(queue.refill_batch);
        format!("{kind},{},{},{low},{fourth},{fifth}", queue.message_bytes, queue.depth)
    };
    queues.iter().map(entry).collect::<Vec<_>>().join(":")
}

struct Entry<'a> {
    text: &'a str,
    fields: Vec<&'a str>,
}

impl<'a> Entry<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, fields: text.trim_end_matches(',').split(',').map(str::trim).collect() }
    }

    fn queue(&self) -> Result<QueueSpec, QueueError> {
        let shape = || QueueError::Shape(self.text.into());
        let per_peer = match (self.fields[0], self.fields.len()) {
            ("P" | "p", ..=6) => true,
            ("S" | "s" | "X" | "x", ..=7) => false,
            _ => return Err(shape()),
        };
        let message_bytes = self.field(1, "size", MESSAGE_BYTES_RANGE)?.ok_or_else(shape)?;
        let depth = self.field(2, "num", 1..=MAX_QUEUE_DEPTH)?.unwrap_or(DEFAULT_DEPTH);
        let quarter = (depth / 4).max(1);
        let low = self.field(3, "low", 0..=depth - 1)?.unwrap_or(depth - quarter);
        let refill_batch = depth - low;
        let sharing = if per_peer {
            let window = self.field(4, "window", 1..=2 * MAX_QUEUE_DEPTH)?;
            let window = window.unwrap_or(2 * refill_batch);
            let reserve = self.field(5, "reserve", 0..=2 * MAX_QUEUE_DEPTH)?;
            Sharing::PerPeer { window, reserve: reserve.unwrap_or((2 * depth / window).max(1)) }
        } else {
            let max_sends = self.field(4, "max_sends", 1..=MAX_QUEUE_DEPTH)?;
            let initial = self.field(5, "initial", 1..=depth)?.unwrap_or(quarter);
            // Checked but unused: queues grow with their peers, not on the device's limit event.
            self.field(6, "limit", 0..=depth)?;
            Sharing::Shared { max_sends: max_sends.unwrap_or((low / 4).max(1)), initial }
        };
        Ok(QueueSpec { message_bytes, depth, refill_batch, sharing })
    }

    /// `None` for a field that is empty or missing.
    fn field(
        &self,
        index: usize,
        field: &'static str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>, QueueError> {
        let text = self.fields.get(index).filter(|text| !text.is_empty());
        text.map(|text| value::whole(text, range))
            .transpose()
            .map_err(|expected| QueueError::Field { entry: self.text.into(), field, expected })
    }
}
