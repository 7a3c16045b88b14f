//! Has Open MPI choose the plug-in before libfabric and the other BTLs, in a job with no flag.

use std::env;
use std::ffi::CStr;

use super::{parameters, sys};
use crate::selection::{self, ABOVE_LIBFABRIC, OB1_PRIORITY};
use crate::settings::{ENVIRONMENT_PREFIX, allows, includes};

fn list(framework: &str) -> String {
    parameters::given(framework).map(|it| it.value).unwrap_or_default()
}

/// Ranks that choose different PMLs end their job. So this depends on the host's devices, and not
/// on the state of their ports.
fn should_win() -> bool {
    allows(&list("btl"), "verbs")
        && allows(&list("pml"), "ob1")
        && !selection::device_drivers().is_empty()
        && !selection::leaves_it_to_libfabric(parameters::given)
}

/// Only ob1 sends over a BTL. It registers after them, so the environment can still set its priority.
pub fn put_ob1_before_libfabric() {
    if should_win() {
        // SAFETY: Open MPI sets variables itself while it starts, so no thread may be reading them.
        unsafe { env::set_var(format!("{ENVIRONMENT_PREFIX}{OB1_PRIORITY}"), ABOVE_LIBFABRIC) };
    }
}

/// Each of these takes a verbs device's windows if it starts, and `ofi` and `uct` can take its messages.
pub fn skip_rival_btls() {
    let skip = |name: &CStr, is_wanted: bool| {
        if !is_wanted && !includes(&list("btl"), &name.to_string_lossy()) {
            // SAFETY: Open MPI is opening its BTLs, and has started none.
            unsafe { sys::glue_skip_btl(name.as_ptr()) };
        }
    };
    if should_win() {
        let is_set = |name| parameters::given(name).is_some();
        let has_nvidia = selection::device_drivers().iter().any(|it| it.starts_with("mlx"));
        let is_for_ucx = has_nvidia && allows(&list("pml"), "ucx");
        skip(c"openib", false);
        skip(c"ofi", is_set("btl_ofi_mode"));
        skip(c"uct", is_set("btl_uct_memory_domains") || is_for_ucx);
    }
}
