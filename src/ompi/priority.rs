//! Has Open MPI choose the plug-in before libfabric and openib, in a job with no flag.

use std::env;

use super::parameters;
use crate::selection::{self, ABOVE_LIBFABRIC, OB1_PRIORITY};
use crate::settings::{ENVIRONMENT_PREFIX, allows, includes};

/// The BTLs that osc/rdma takes for a window before it looks at any other.
const WINDOW_BTLS: &str = "osc_rdma_btls";
/// Its defaults in every series, less `ofi` and `openib`.
const WITHOUT_RIVALS: &str = "ugni,uct,ucp";

/// ob1 and osc/rdma register after the BTLs, so the environment can still set their parameters.
///
/// Ranks that choose differently end their job. So this depends on the host's devices, and not on
/// the state of their ports.
pub fn put_before_libfabric() {
    let list = |name| parameters::given(name).map(|it| it.value).unwrap_or_default();
    let (btls, pmls) = (list("btl"), list("pml"));
    if !(allows(&btls, "verbs") && allows(&pmls, "ob1"))
        || selection::device_drivers().is_empty()
        || selection::leaves_it_to_libfabric(parameters::given)
    {
        return;
    }
    // Only ob1 sends over a BTL.
    set(OB1_PRIORITY, ABOVE_LIBFABRIC);
    let names_a_rival = includes(&btls, "ofi") || includes(&btls, "openib");
    if !names_a_rival && parameters::given(WINDOW_BTLS).is_none() {
        set(WINDOW_BTLS, WITHOUT_RIVALS);
    }
}

fn set(name: &str, value: &str) {
    // SAFETY: Open MPI sets variables itself while it starts, so no thread may be reading them.
    unsafe { env::set_var(format!("{ENVIRONMENT_PREFIX}{name}"), value) };
}
