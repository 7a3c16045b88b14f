//! Has Open MPI choose the plug-in before libfabric and the other BTLs, in a job with no flag.

use std::env;

use super::{parameters, sys};
use crate::selection::{self, ABOVE_LIBFABRIC, OB1_PRIORITY};
use crate::settings::{ENVIRONMENT_PREFIX, allows};

fn list(framework: &str) -> String {
    parameters::given(framework).map(|it| it.value).unwrap_or_default()
}

/// Ranks that choose different PMLs end their job. So this depends on the host's devices, and not
/// on the state of their ports.
fn could_win() -> bool {
    allows(&list("btl"), "verbs")
        && allows(&list("pml"), "ob1")
        && !selection::device_drivers().is_empty()
}

/// Only ob1 sends over a BTL. It registers after them, so the environment can still set its priority.
pub fn put_ob1_before_libfabric() {
    if could_win() && !selection::leaves_it_to_libfabric(parameters::given) {
        // SAFETY: Open MPI sets variables itself while it starts, so no thread may be reading them.
        unsafe { env::set_var(format!("{ENVIRONMENT_PREFIX}{OB1_PRIORITY}"), ABOVE_LIBFABRIC) };
    }
}

/// Each of these takes a verbs device's windows if it starts, and `ofi` and `uct` can take its messages.
pub fn skip_rival_btls() {
    // SAFETY: this only looks at a list of Open MPI's.
    let has_ucx = || allows(&list("pml"), "ucx") && unsafe { sys::glue_has_btl(c"uct".as_ptr()) };
    if !could_win() || (selection::has_nvidia(&selection::device_drivers()) && has_ucx()) {
        return;
    }
    for name in [c"openib", c"ofi", c"uct"] {
        if !selection::asks_for_btl(&name.to_string_lossy(), parameters::given) {
            // SAFETY: Open MPI is opening its BTLs, and has started none.
            unsafe { sys::glue_skip_btl(name.as_ptr()) };
        }
    }
}
