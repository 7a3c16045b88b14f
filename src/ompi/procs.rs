//! Peers: their cards in the modex, and Open MPI's adding and removing of them.

use std::ffi::c_int;
use std::slice;

use super::sys::{self, Endpoint, Module, endpoint_of, peer_of};
use super::{component, guard, report, state};
use crate::protocol::PeerId;
use crate::protocol::card::{Card, Name};
use crate::protocol::fault::Fault;

pub fn publish(card: &Card) {
    let bytes = card.encode();
    // SAFETY: the component is static, and the bytes are copied.
    let status = unsafe { sys::glue_publish(component::identity(), bytes.as_ptr(), bytes.len()) };
    if status != sys::OPAL_SUCCESS {
        report::die(&format!("cannot publish this rank's ports (runtime status {status})"));
    }
}

/// May block, so the lock must not be held.
pub fn fetch_card(name: Name) -> Result<Card, Fault> {
    let mut count = 0;
    // SAFETY: the component is static. The result is null, or `count` bytes that are ours to free.
    unsafe {
        let bytes = sys::glue_fetch(component::identity(), name.into(), &mut count);
        if bytes.is_null() {
            return Err(Fault::NoCard);
        }
        let card = Card::decode(slice::from_raw_parts(bytes, count));
        libc::free(bytes.cast());
        Ok(card?)
    }
}

/// Open MPI's record of a process, made now if it has none.
pub fn find(name: Name) -> *mut sys::opal_proc_t {
    // SAFETY: only threads inside Open MPI come here, never the helper.
    unsafe { sys::glue_proc_named(name.into()) }
}

pub fn host_of(name: Name) -> String {
    let proc = find(name);
    // SAFETY: Open MPI keeps the record, and the text is ours to free.
    let host = (!proc.is_null()).then(|| unsafe { sys::take_text(sys::glue_proc_host(proc)) });
    host.flatten().unwrap_or_else(|| "an unknown host".into())
}

/// Whether a process is of another job, and no group or communicator here has it any more.
/// `MPI_Comm_disconnect` tells a BTL nothing, but leaves only the references of the process list
/// and, if it has added the process, r2.
pub fn is_disconnected(name: Name, peer: PeerId) -> bool {
    let (proc, is_added) = (find(name), state::lock().added.contains(&peer));
    name.job != report::own_process().name.job
        // SAFETY: Open MPI keeps the record.
        && (proc.is_null() || unsafe { sys::glue_proc_references(proc) } <= 1 + c_int::from(is_added))
}

/// Open MPI would take an error here as a reason to use TCP in silence. So a peer that is out of
/// reach is left to other transports, and one that is set up wrongly ends the job.
fn add(name: Name, is_like_us: bool) -> Option<PeerId> {
    let card = if is_like_us { fetch_card(name) } else { Err(Fault::Architecture) };
    let mut state = state::lock();
    let added = card.clone().and_then(|card| state.transport.add_peer(name, &card));
    let fault = match added {
        Ok(peer) => {
            assert!((peer.0 as usize) < sys::MAX_PEERS, "too many peers");
            if name.job != report::own_process().name.job {
                state.added.insert(peer);
            }
            return Some(peer);
        }
        Err(fault) => fault,
    };
    let (ours, is_required) = (state.transport.card().clone(), state.settings.require);
    drop(state);
    let explain = || report::out_of_reach(name, &fault, &ours, card.as_ref().ok());
    match fault {
        Fault::QueuesDiffer { .. } | Fault::Wire(_) => report::die(&explain()),
        _ if is_required => report::die(&format!("btl_verbs_require is set, but {}", explain())),
        _ => report::verbose(explain),
    }
    None
}

/// `reachable` is null when Open MPI adds one peer on first use.
pub unsafe extern "C" fn add_procs(
    _: *mut Module,
    count: usize,
    procs: *mut *mut sys::opal_proc_t,
    endpoints: *mut *mut Endpoint,
    reachable: *mut sys::opal_bitmap_t,
) -> c_int {
    guard(|| {
        for index in 0..count {
            // SAFETY: both arrays and the bitmap have `count` entries, and each process is live.
            unsafe {
                let proc = procs.add(index).read();
                let peer = add(sys::glue_proc_name(proc).into(), sys::glue_proc_is_like_us(proc));
                endpoints.add(index).write(peer.map(endpoint_of).unwrap_or_default());
                if peer.is_some() && !reachable.is_null() {
                    sys::glue_mark_reachable(reachable, index as c_int);
                }
            }
        }
        sys::OPAL_SUCCESS
    })
}

/// Connections close when either end finalizes, where all peers' sends drain together.
pub unsafe extern "C" fn del_procs(
    _: *mut Module,
    count: usize,
    _: *mut *mut sys::opal_proc_t,
    endpoints: *mut *mut Endpoint,
) -> c_int {
    guard(|| {
        if let Some(state) = state::slot().as_mut() {
            for index in 0..count {
                // SAFETY: the array has `count` entries.
                let endpoint = unsafe { endpoints.add(index).read() };
                if !endpoint.is_null() {
                    state.transport.release_peer(peer_of(endpoint));
                }
            }
        }
        sys::OPAL_SUCCESS
    })
}
