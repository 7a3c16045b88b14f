//! The registration cache.
//!
//! A registration points at pages, not addresses. So one is reused only while we are sure to hear
//! of its pages' end: from userfaultfd, which `monitor` reads, or from hooks that the user trusts.
//! Both report to `changes`, and the cache applies that log before it answers.

mod changes;
mod entry;
mod mappings;
mod monitor;
mod table;
mod userfaultfd;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use self::changes::Changes;
use self::entry::Accounts;
pub use self::entry::{Access, Charge, Entry, Keys, Refusal};
use self::mappings::{Kind, Mapping};
pub use self::monitor::Monitor;
use self::table::Table;
pub use self::userfaultfd::{Unavailable, Userfaultfd};
use crate::lock::Lock;
use crate::verbs::{Registrar, page_bytes};

/// The ranks of a node share a device's table of registrations, which may hold under a million.
const MAX_ENTRIES: usize = 4096;

/// Asking the kernel about a mapping costs as much as a registration. So a few that cannot be
/// watched are remembered, each for a few transfers, since nobody says when one goes away.
const MAX_UNWATCHABLE: usize = 16;
const UNWATCHABLE_USES: u32 = 64;

/// Who reports changed pages.
pub struct Sources {
    pub changes: &'static Changes,
    pub monitor: Option<Monitor>,
    /// Whether hooks in the C library report to `changes`, and are trusted where the monitor is blind.
    pub trusts_hooks: bool,
}

/// What is known of the log of changes, when an entry is looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Log {
    Complete,
    /// It may lack what [`Monitor::is_watching`] describes, so a hit must ask the kernel.
    MayLag,
}

pub struct Limits {
    /// What may be registered for transfers at once, if locked memory is limited.
    pub locked_bytes: Option<usize>,
    /// What may stay registered between transfers.
    pub cached_bytes: usize,
}

/// Proof that a change to some pages will be reported from now on.
pub struct Watch(Vec<Range<usize>>);

pub struct Cache {
    contents: Lock<Contents>,
    sources: Sources,
    registrar: Registrar,
    accounts: Arc<Accounts>,
    max_cached_bytes: usize,
    start_of_bss: usize,
}

/// The lock is never held across a verb: entries that leave are dropped after it is released.
#[derive(Default)]
struct Contents {
    /// One for each level of access.
    tables: [Table<Arc<Entry>>; 3],
    uses: u64,
    unwatchable: VecDeque<(Range<usize>, u32)>,
}

/// The whole pages that hold a buffer.
pub fn pages_of(address: usize, bytes: usize) -> Range<usize> {
    let mask = !(page_bytes() - 1);
    address & mask..address.saturating_add(bytes.max(1)).saturating_add(!mask) & mask
}

pub fn is_read_only(pages: &Range<usize>) -> bool {
    mappings::covering(pages).iter().any(|mapping| !mapping.is_writable)
}

impl Cache {
    pub fn new(registrar: Registrar, sources: Sources, limits: Limits) -> Self {
        let limit_bytes = limits.locked_bytes.unwrap_or(usize::MAX);
        Self {
            contents: Lock::default(),
            sources,
            registrar,
            accounts: Arc::new(Accounts { limit_bytes, ..Accounts::default() }),
            max_cached_bytes: limits.cached_bytes,
            start_of_bss: mappings::start_of_bss(),
        }
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// How many registrations have been made, and how many exist now.
    pub fn counts(&self) -> (u64, u64) {
        self.apply_changes();
        (self.accounts.made.load(Relaxed), self.accounts.open.load(Relaxed))
    }

    pub fn charged_bytes(&self) -> usize {
        self.accounts.charged_bytes.load(Relaxed)
    }

    /// A cached entry that covers `pages` as they are now.
    pub fn find(&self, pages: &Range<usize>, access: Access, log: Log) -> Option<Arc<Entry>> {
        let find = || self.update(|contents, _| contents.find(pages, access));
        let entry = find()?;
        if log == Log::Complete {
            return Some(entry);
        }
        let mut parts = entry.watched.iter().map(|part| intersection(part, pages));
        if !parts.all(|part| part.is_empty() || self.is_watching(&part)) {
            self.forget(pages);
            return None;
        }
        // Only now is the log known to be complete.
        find().filter(|found| Arc::ptr_eq(found, &entry))
    }

    /// Arranges to hear of changes to `pages`, if that can be done.
    pub fn watch(&self, pages: &Range<usize>) -> Option<Watch> {
        let Sources { monitor, trusts_hooks, .. } = &self.sources;
        if (monitor.is_none() && !trusts_hooks) || self.contents.lock().is_known_unwatchable(pages)
        {
            return None;
        }
        let mut mappings = mappings::covering(pages);
        if mappings.len() > 1 && pages.start == pages_of(self.start_of_bss, 0).start {
            mappings.retain(|it| it.kind != Kind::FileOrShared || it.range.start > pages.start);
        }
        let Some(blind) = mappings.iter().find(|mapping| !self.watch_mapping(mapping)) else {
            return Some(Watch(mappings.iter().map(|it| intersection(&it.range, pages)).collect()));
        };
        if *trusts_hooks && mappings.iter().all(|mapping| mapping.kind != Kind::Inaccessible) {
            return Some(Watch(Vec::new()));
        }
        self.contents.lock().note_unwatchable(blind.range.clone());
        None
    }

    fn watch_mapping(&self, mapping: &Mapping) -> bool {
        let Some(monitor) = self.sources.monitor.as_ref() else { return false };
        if mapping.kind != Kind::Anonymous {
            return false;
        }
        // Entries from an earlier mapping here must not pass for watched again.
        if !monitor.is_watching(&mapping.range) {
            self.forget(&mapping.range);
        }
        // Even if it seems to be watched, since only this tells another userfaultfd from ours.
        monitor.watch(&mapping.range)
    }

    fn is_watching(&self, range: &Range<usize>) -> bool {
        self.sources.monitor.as_ref().is_some_and(|monitor| monitor.is_watching(range))
    }

    /// Registers `pages`, making room if it must, and caches the entry if they are watched.
    ///
    /// # Safety
    ///
    /// Devices and peers may use `pages` as `access` allows, and `watch` is for them.
    pub unsafe fn register(
        &self,
        pages: &Range<usize>,
        access: Access,
        charge: Charge,
        watch: Option<Watch>,
    ) -> Result<Arc<Entry>, Refusal> {
        // SAFETY: by the caller's promise.
        let register =
            || unsafe { Entry::register(&self.registrar, &self.accounts, pages, access, charge) };
        let mut entry = self.making_room(register)?;
        let Some(Watch(watched)) = watch.filter(|_| pages.len() <= self.max_cached_bytes) else {
            return Ok(Arc::new(entry));
        };
        entry.watched = watched;
        let entry = Arc::new(entry);
        self.update(|contents, removed| {
            contents.insert(pages, access, Arc::clone(&entry), removed);
            while contents.exceeds(self.max_cached_bytes) {
                removed.extend(contents.remove_oldest(|_| true));
            }
        });
        Ok(entry)
    }

    fn making_room<T>(&self, register: impl Fn() -> Result<T, Refusal>) -> Result<T, Refusal> {
        self.apply_changes();
        loop {
            match register() {
                Err(refusal) if refusal.is_shortage() && self.evict_one_idle() => {}
                outcome => return outcome,
            }
        }
    }

    /// Stops reusing whatever overlaps `range`. A transfer keeps its own entry until it ends.
    pub fn forget(&self, range: &Range<usize>) {
        self.update(|contents, removed| contents.remove_overlapping(range, removed));
    }

    /// Unpins the pages that the program has given up.
    pub fn apply_changes(&self) {
        self.update(|_, _| ());
    }

    pub fn evict_idle(&self) {
        while self.evict_one_idle() {}
    }

    fn evict_one_idle(&self) -> bool {
        let is_idle = |entry: &Arc<Entry>| Arc::strong_count(entry) == 1;
        let evicted = self.contents.lock().remove_oldest(is_idle);
        evicted.is_some()
    }

    /// Applies the log and then `change`, under the lock.
    fn update<T>(&self, change: impl FnOnce(&mut Contents, &mut Vec<Arc<Entry>>) -> T) -> T {
        let mut removed = Vec::new();
        let mut contents = self.contents.lock();
        while let Some(range) = self.sources.changes.pop() {
            contents.remove_overlapping(&range, &mut removed);
        }
        change(&mut contents, &mut removed)
    }
}

impl Contents {
    fn find(&mut self, pages: &Range<usize>, access: Access) -> Option<Arc<Entry>> {
        self.uses += 1;
        let able = &mut self.tables[access as usize..];
        able.iter_mut().find_map(|table| table.find(pages, self.uses)).cloned()
    }

    fn insert(
        &mut self,
        pages: &Range<usize>,
        access: Access,
        entry: Arc<Entry>,
        removed: &mut Vec<Arc<Entry>>,
    ) {
        self.uses += 1;
        for lesser in &mut self.tables[..access as usize] {
            lesser.remove_within(pages, removed);
        }
        self.tables[access as usize].insert(pages.clone(), entry, self.uses, removed);
    }

    fn remove_overlapping(&mut self, range: &Range<usize>, removed: &mut Vec<Arc<Entry>>) {
        self.tables.iter_mut().for_each(|table| table.remove_overlapping(range, removed));
    }

    fn exceeds(&self, max_bytes: usize) -> bool {
        self.tables.iter().map(Table::len).sum::<usize>() > MAX_ENTRIES
            || self.tables.iter().map(Table::bytes).sum::<usize>() > max_bytes
    }

    fn remove_oldest(&mut self, may_go: impl Fn(&Arc<Entry>) -> bool) -> Option<Arc<Entry>> {
        let candidates = self.tables.iter_mut().filter_map(|it| Some((it.oldest(&may_go)?, it)));
        let ((_, start), table) = candidates.min_by_key(|&(oldest, _)| oldest)?;
        Some(table.remove(start))
    }

    fn is_known_unwatchable(&mut self, pages: &Range<usize>) -> bool {
        self.unwatchable.retain(|&(_, uses_left)| uses_left > 0);
        let overlaps =
            |(range, _): &&mut (Range<usize>, u32)| !intersection(range, pages).is_empty();
        self.unwatchable.iter_mut().find(overlaps).map(|(_, uses_left)| *uses_left -= 1).is_some()
    }

    fn note_unwatchable(&mut self, range: Range<usize>) {
        self.unwatchable.truncate(MAX_UNWATCHABLE - 1);
        self.unwatchable.push_front((range, UNWATCHABLE_USES));
    }
}

fn intersection(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
