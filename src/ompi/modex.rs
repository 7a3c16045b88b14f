//! What the runtime knows of other processes: their modex entries, and Open MPI's records of them.

use std::{collections::BTreeSet, ffi::CString, slice};

use super::{report, sessions, sys};
use crate::protocol::{Fault, ModexEntry, Name};

/// The version is Open MPI's, so that builds of different wire versions find each other's entries,
/// and refuse them clearly.
fn key(restarts: u32) -> CString {
    let suffix = if restarts == 0 { String::new() } else { format!(".{restarts}") };
    let key = format!("btl.verbs.{}.{}{suffix}", sys::GLUE_MAJOR, sys::GLUE_MINOR);
    CString::new(key).expect("it has no NUL")
}

/// Under the key for this job, and the one for other jobs, which cannot know of its restarts.
pub fn publish(entry: &ModexEntry) {
    let bytes = entry.encode();
    for key in BTreeSet::from([0, sessions::restarts()]).into_iter().map(key) {
        // SAFETY: the key and the bytes are copied.
        let status =
            unsafe { sys::glue_publish(key.as_ptr().cast_mut(), bytes.as_ptr(), bytes.len()) };
        if status != sys::OPAL_SUCCESS {
            report::die(&format!("cannot publish this rank's ports (runtime status {status})"));
        }
    }
}

/// May block.
#[cold]
pub fn fetch(name: Name) -> Result<ModexEntry, Fault> {
    let is_of_this_job = name.job == report::own_process().name.job;
    let (key, mut count) = (key(if is_of_this_job { sessions::restarts() } else { 0 }), 0);
    // SAFETY: the result is null, or `count` bytes that are ours to free.
    unsafe {
        let bytes = sys::glue_fetch(name.into(), key.as_ptr(), &mut count);
        if bytes.is_null() {
            return Err(Fault::NoModexEntry);
        }
        let entry = ModexEntry::decode(slice::from_raw_parts(bytes, count));
        libc::free(bytes.cast());
        Ok(entry?)
    }
}

/// Open MPI's record of a process, made now if it has none.
pub fn proc_of(name: Name) -> *mut sys::opal_proc_t {
    // SAFETY: only threads inside Open MPI come here, never the helper.
    unsafe { sys::glue_proc_named(name.into()) }
}

pub fn host_of(name: Name) -> String {
    let proc = proc_of(name);
    // SAFETY: Open MPI keeps the record, and the text is ours to free.
    let host = (!proc.is_null()).then(|| unsafe { sys::take_text(sys::glue_proc_host(proc)) });
    host.flatten().unwrap_or_else(|| "an unknown host".into())
}
