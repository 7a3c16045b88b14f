//! Registers the application's memory on every rail, and serves software atomics on it.
//!
//! Open MPI calls this from its registration cache, whose hooks run inside `free`. So the one lock
//! here is never held while memory is allocated or freed, nor while a verb is called.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{array, mem, ptr};

use rdma_sys::ibv_access_flags as Flags;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::device::Device;
use super::memory::Region;
use super::rail::Rail;
use crate::protocol::fabric::{Atomic, MAX_RAILS, Remote};
use crate::protocol::fault::DeviceError;

/// What may be done to a range, besides the local device reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
    pub remote_atomic: bool,
}

impl Rights {
    /// Asks for no write access unless some is wanted, so that read-only pages can be sources.
    pub(super) fn flags(self, iwarp: bool, device_atomics: bool) -> Flags {
        let flag = |wanted: bool, flag: Flags| if wanted { flag } else { Flags(0) };
        let written = self.local_write || self.remote_write || self.remote_atomic;
        // On iWARP the answer to a read arrives as a remote write.
        let remote_write = self.remote_write || (iwarp && self.local_write);
        flag(written, Flags::IBV_ACCESS_LOCAL_WRITE)
            | flag(self.remote_read, Flags::IBV_ACCESS_REMOTE_READ)
            | flag(remote_write, Flags::IBV_ACCESS_REMOTE_WRITE)
            | flag(self.remote_atomic && device_atomics, Flags::IBV_ACCESS_REMOTE_ATOMIC)
    }
}

#[derive(Clone)]
pub struct Registrar(Arc<Shared>);

struct Shared {
    devices: Vec<Arc<Device>>,
    /// Each rail's index in `devices`.
    rail_devices: Vec<usize>,
    targets: AtomicTargets,
}

impl Registrar {
    /// The rails number their devices from 0, in order of first appearance.
    pub(super) fn new(rails: &[Arc<Rail>]) -> Self {
        let rail_devices: Vec<usize> = rails.iter().map(|rail| rail.port.device.into()).collect();
        let mut devices = Vec::new();
        for (rail, &device) in rails.iter().zip(&rail_devices) {
            if device == devices.len() {
                devices.push(Arc::clone(&rail.device));
            }
        }
        Self(Arc::new(Shared { devices, rail_devices, targets: AtomicTargets::default() }))
    }

    /// How many times each range is pinned, and so counts against the locked-memory limit.
    pub fn devices(&self) -> usize {
        self.0.devices.len()
    }

    /// # Safety
    ///
    /// Devices, peers and [`apply_atomic`](crate::protocol::fabric::Host::apply_atomic) may use
    /// the range as `rights` allow, until the registration is dropped.
    pub unsafe fn register(
        &self,
        address: *mut u8,
        bytes: usize,
        rights: Rights,
    ) -> Result<Registration, DeviceError> {
        let mut regions = [const { None }; MAX_RAILS];
        let mut refusal = None;
        for (region, device) in regions.iter_mut().zip(&self.0.devices) {
            // SAFETY: the caller's promise.
            match unsafe { Region::new(device, address, bytes, rights) } {
                Ok(made) => *region = Some(made),
                Err(error) if device.has_gone(error) => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        refusal.filter(|_| regions.iter().all(Option::is_none)).map_or(Ok(()), Err)?;
        let registration =
            Registration { regions, registrar: self.clone(), is_target: rights.remote_atomic };
        for key in registration.target_keys() {
            self.0.targets.insert(key, Span { address: address.expose_provenance(), bytes });
        }
        Ok(registration)
    }

    pub(super) fn apply_atomic(&self, rail: usize, at: Remote, operation: Atomic) -> Option<u64> {
        let device = *self.0.rail_devices.get(rail)?;
        self.0.targets.apply((device, at.key), at.address as usize, operation)
    }
}

/// A range that is registered on every rail until this is dropped.
pub struct Registration {
    /// One for each device that has not gone.
    regions: [Option<Region>; MAX_RAILS],
    registrar: Registrar,
    is_target: bool,
}

impl Registration {
    /// Indexed by rail.
    pub fn local_keys(&self) -> [u32; MAX_RAILS] {
        self.keys(Region::local_key)
    }

    /// Indexed by rail.
    pub fn remote_keys(&self) -> [u32; MAX_RAILS] {
        self.keys(Region::remote_key)
    }

    fn keys(&self, key: fn(&Region) -> u32) -> [u32; MAX_RAILS] {
        let region = |rail: usize| self.regions[*self.registrar.0.rail_devices.get(rail)?].as_ref();
        array::from_fn(|rail| region(rail).map_or(0, key))
    }

    fn target_keys(&self) -> impl Iterator<Item = Key> {
        let regions = self.regions.iter().enumerate().filter(|_| self.is_target);
        regions.filter_map(|(device, region)| Some((device, region.as_ref()?.remote_key())))
    }
}

impl Drop for Registration {
    /// Runs before the regions drop, and so before a device can hand out their keys again.
    fn drop(&mut self) {
        for key in self.target_keys() {
            self.registrar.0.targets.lock().remove(&key);
        }
    }
}

/// A device's index and one of its remote keys.
type Key = (usize, u32);

#[derive(Clone, Copy)]
struct Span {
    address: usize,
    bytes: usize,
}

/// The ranges that allow remote atomics.
#[derive(Default)]
struct AtomicTargets(Mutex<FxHashMap<Key, Span>>);

impl AtomicTargets {
    fn lock(&self) -> MutexGuard<'_, FxHashMap<Key, Span>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A full table moves into a larger one, which is allocated with the lock released.
    fn insert(&self, key: Key, span: Span) {
        let mut spare = FxHashMap::default();
        loop {
            let mut table = self.lock();
            let needed = table.len() + 1;
            if table.capacity() < needed && spare.capacity() >= needed {
                spare.extend(table.drain());
                mem::swap(&mut *table, &mut spare);
            }
            if table.capacity() >= needed {
                table.insert(key, span);
                return;
            }
            drop(table);
            spare = FxHashMap::with_capacity_and_hasher(2 * needed, FxBuildHasher);
        }
    }

    fn apply(&self, key: Key, address: usize, operation: Atomic) -> Option<u64> {
        let table = self.lock();
        let span = table.get(&key)?;
        let end = address.checked_sub(span.address)?.checked_add(size_of::<u64>())?;
        if end > span.bytes || !address.is_multiple_of(size_of::<u64>()) {
            return None;
        }
        // SAFETY: the word is aligned and inside a range that was registered for atomics, and the
        // lock keeps that registration alive.
        let word = unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address)) };
        Some(match operation {
            Atomic::FetchAdd(addend) => word.fetch_add(addend, Ordering::SeqCst),
            Atomic::CompareSwap { compare, swap } => {
                let (Ok(old) | Err(old)) =
                    word.compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst);
                old
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_asks_for_no_write_access() {
        let source = Rights { remote_read: true, ..Rights::default() };
        assert_eq!(source.flags(true, true).0, Flags::IBV_ACCESS_REMOTE_READ.0);
    }

    #[test]
    fn a_reads_target_is_remotely_writable_on_iwarp_alone() {
        let target = Rights { local_write: true, ..Rights::default() };
        let local = Flags::IBV_ACCESS_LOCAL_WRITE;
        assert_eq!(target.flags(false, true).0, local.0);
        assert_eq!(target.flags(true, true).0, (local | Flags::IBV_ACCESS_REMOTE_WRITE).0);
    }

    #[test]
    fn atomics_are_asked_only_of_a_device_that_has_them() {
        let window = Rights { remote_atomic: true, ..Rights::default() };
        let local = Flags::IBV_ACCESS_LOCAL_WRITE;
        assert_eq!(window.flags(false, false).0, local.0);
        assert_eq!(window.flags(false, true).0, (local | Flags::IBV_ACCESS_REMOTE_ATOMIC).0);
    }

    /// With relaxed ordering, a polled ring or a finished put could show stale bytes.
    #[test]
    fn no_registration_asks_for_more_than_access() {
        let (local_write, remote_read, remote_write, remote_atomic) = (true, true, true, true);
        let all = Rights { local_write, remote_read, remote_write, remote_atomic };
        let access = Flags::IBV_ACCESS_LOCAL_WRITE
            | Flags::IBV_ACCESS_REMOTE_READ
            | Flags::IBV_ACCESS_REMOTE_WRITE
            | Flags::IBV_ACCESS_REMOTE_ATOMIC;
        assert_eq!(all.flags(true, true).0, access.0);
    }

    #[test]
    fn a_software_atomic_reaches_only_whole_aligned_words_under_its_key() {
        let mut words = [1u64, 2, 3, 4];
        let address = words.as_mut_ptr().expose_provenance() + 8;
        let targets = AtomicTargets::default();
        for key in 0..1000 {
            targets.insert((0, key), Span { address, bytes: 20 });
        }
        let add = Atomic::FetchAdd(10);
        for outside in [address - 8, address + 4, address + 16, usize::MAX - 7, 0] {
            assert_eq!(targets.apply((0, 0), outside, add), None);
        }
        assert_eq!(targets.apply((1, 0), address, add), None);
        assert_eq!(targets.apply((0, 1000), address, add), None);
        assert_eq!(targets.apply((0, 0), address, add), Some(2));
        let swap = |compare| Atomic::CompareSwap { compare, swap: 9 };
        assert_eq!(targets.apply((0, 999), address + 8, swap(0)), Some(3));
        assert_eq!(targets.apply((0, 500), address + 8, swap(3)), Some(3));
        assert_eq!(words, [1, 12, 9, 4]);
    }
}
