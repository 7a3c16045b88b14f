//! What the runtime knows of other processes: their modex entries, and Open MPI's records of them.

use std::slice;

use super::{report, sys};
use crate::protocol::{Fault, ModexEntry, Name};

pub fn publish(entry: &ModexEntry) {
    let bytes = entry.encode();
    // SAFETY: the bytes are copied.
    let status = unsafe { sys::glue_publish(bytes.as_ptr(), bytes.len()) };
    if status != sys::OPAL_SUCCESS {
        report::die(&format!("cannot publish this rank's ports (runtime status {status})"));
    }
}

/// May block.
#[cold]
pub fn fetch(name: Name) -> Result<ModexEntry, Fault> {
    let mut count = 0;
    // SAFETY: the result is null, or `count` bytes that are ours to free.
    unsafe {
        let bytes = sys::glue_fetch(name.into(), &mut count);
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
