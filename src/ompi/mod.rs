//! The boundary with Open MPI. Everything that C calls is here, and so is every call into C.
//!
//! Calls go down this list, and never up:
//!
//! | Files | Job |
//! |---|---|
//! | `component`, `builds`, `priority`, `start`, `module`, `stop`, `helper`, `parameters` | The plug-in's life |
//! | `procs`, `send`, `one_sided`, `register`, `progress` | The entry points, and the calls back up |
//! | `state` | All that those share |
//! | `descriptor`, `callback`, `handle`, `cache`, `yielding`, `purpose` | What Open MPI holds of ours, and what for |
//! | `truncation`, `dynamic_lock`, `fault_tolerance`, `staging`, `refusals` | Each keeps a fault of Open MPI's from reaching the program |
//! | `hooks`, `threads`, `explain`, `modex`, `sessions`, `report`, `sys` | What the runtime knows, and what we print |

mod builds;
mod cache;
mod callback;
mod component;
mod descriptor;
mod dynamic_lock;
mod explain;
mod fault_tolerance;
mod handle;
mod helper;
mod hooks;
mod modex;
mod module;
mod offered;
mod one_sided;
mod parameters;
mod priority;
mod procs;
mod progress;
mod purpose;
mod refusals;
mod register;
mod report;
mod send;
mod sessions;
mod staging;
mod start;
mod state;
mod stop;
mod sys;
mod threads;
mod truncation;
mod yielding;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Wraps every entry point. After a panic the transport's accounts cannot be trusted, and carrying
/// on could corrupt messages, so the process ends.
#[inline(always)]
fn guard<T>(entry: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(entry))
        .unwrap_or_else(|_| report::die("internal error; please report the message above"))
}
