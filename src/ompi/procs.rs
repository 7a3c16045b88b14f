//! The entry points by which Open MPI adds and removes peers.

use std::{ffi::c_int, sync::Arc};

use super::sys::{self, Module, RawEndpoint};
use super::{explain, guard, modex, report, sessions::SessionLock, state::State};
use crate::protocol::{Fault, Name};

/// Open MPI would take an error here as a reason to use TCP in silence. So a peer that is out of
/// reach is left to other transports, and one that is set up wrongly ends the job.
fn add(state: &State, name: Name, is_like_us: bool) -> Option<*mut RawEndpoint> {
    let entry = if is_like_us { modex::fetch(name) } else { Err(Fault::Architecture) };
    let fault = match entry.clone().and_then(|entry| state.transport.add_endpoint(name, &entry)) {
        Ok(endpoint) => {
            if name.job != report::own_process().name.job {
                state.added.lock().insert(endpoint.id);
            }
            return Some(Arc::as_ptr(&endpoint).cast_mut().cast());
        }
        Err(fault) => fault,
    };
    let (ours, theirs) = (&state.transport.modex_entry().ports, entry.ok().map(|it| it.ports));
    let explain = || explain::out_of_reach(name, &fault, ours, theirs.as_deref());
    let is_required = state.settings.require;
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
    endpoints: *mut *mut RawEndpoint,
    reachable: *mut sys::opal_bitmap_t,
) -> c_int {
    // SAFETY: this is an entry point of the module.
    guard(|| unsafe { State::get() }.session_lock.iter().for_each(SessionLock::hold));
    for index in 0..count {
        // SAFETY: both arrays and the bitmap have `count` entries, and each process is live.
        guard(|| unsafe {
            let proc = procs.add(index).read();
            let (name, is_like_us) = (sys::glue_proc_name(proc), sys::glue_proc_is_like_us(proc));
            let endpoint = add(State::get(), name.into(), is_like_us);
            endpoints.add(index).write(endpoint.unwrap_or_default());
            if endpoint.is_some() && !reachable.is_null() {
                sys::glue_mark_reachable(reachable, index as c_int);
            }
        });
    }
    sys::OPAL_SUCCESS
}

/// Connections close when either end finalizes, where all peers' sends drain together.
pub unsafe extern "C" fn del_procs(
    _: *mut Module,
    count: usize,
    _: *mut *mut sys::opal_proc_t,
    endpoints: *mut *mut RawEndpoint,
) -> c_int {
    let Some(state) = State::shared() else { return sys::OPAL_SUCCESS };
    // SAFETY: the array has `count` entries, each null or from `add_procs`.
    guard(|| unsafe {
        let endpoints = (0..count).map(|index| endpoints.add(index).read());
        for endpoint in endpoints.filter(|endpoint| !endpoint.is_null()) {
            state.transport.release_endpoint(sys::endpoint(endpoint).id);
        }
    });
    sys::OPAL_SUCCESS
}
