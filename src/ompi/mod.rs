//! The boundary with Open MPI. Everything that C calls is here, and so is every call into C.
//!
//! `component` starts and stops the `state`. `module` lists the entry points, which are in `procs`,
//! `send`, `one_sided` and `handle`; `progress` makes the calls back up. The state's lock is never
//! held across such a call, a modex get or a call into the registration cache.
//!
//! Some files keep a fault of Open MPI's from reaching the program: `truncation`, `dynamic_lock`,
//! `fault_tolerance`, `staging` and `refusals`.

mod cache;
mod component;
mod descriptor;
mod dynamic_lock;
mod fault_tolerance;
mod handle;
mod helper;
mod hooks;
mod module;
mod offered;
mod one_sided;
mod parameters;
mod procs;
mod progress;
mod refusals;
mod report;
mod send;
mod staging;
mod start;
mod state;
mod stop;
mod sys;
mod threads;
mod truncation;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Wraps every entry point. After a panic the transport's accounts cannot be trusted, and carrying
/// on could corrupt messages, so the process ends.
#[inline(always)]
fn guard<T>(entry: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(entry))
        .unwrap_or_else(|_| report::die("internal error; please report the message above"))
}
