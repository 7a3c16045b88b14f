//! The one module: its limits, its flags and its table of entry points.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::sys::{self, Module};
use super::{cache, component, guard, one_sided, procs, progress, send, state, stop};
use crate::protocol::budget::Plan;
use crate::settings::ModuleSettings;

/// The structure's tail is longer in builds with CUDA, and stays zero in all.
#[repr(C)]
struct Padded(Module, [usize; 8]);

static mut MODULE: MaybeUninit<Padded> = MaybeUninit::zeroed();

/// Where ob1 starts to pipeline, when registrations are not worth keeping.
const PIPELINE_MARGIN_BYTES: usize = 256 << 10;

#[inline]
pub fn pointer() -> *mut Module {
    (&raw mut MODULE).cast()
}

/// Fills the module in, before Open MPI is given it.
pub fn describe(settings: &ModuleSettings, plan: &Plan, link_megabits: u32, has_cache: bool) {
    // SAFETY: a C structure of numbers, pointers and optional functions.
    let mut module: Module = unsafe { std::mem::zeroed() };
    module.btl_component = component::pointer();
    module.btl_eager_limit = settings.eager_limit;
    module.btl_rndv_eager_limit = settings.rndv_eager_limit;
    module.btl_max_send_size = settings.max_send_size;
    module.btl_exclusivity = settings.exclusivity;
    module.btl_latency = settings.latency;
    module.btl_bandwidth = settings.bandwidth.unwrap_or(link_megabits).max(1);
    module.btl_flags = sys::MCA_BTL_FLAGS_SEND;
    module.btl_add_procs = Some(procs::add_procs);
    module.btl_del_procs = Some(procs::del_procs);
    module.btl_finalize = Some(finalize);
    module.btl_register_error = Some(register_error);
    module.btl_alloc = Some(send::alloc);
    module.btl_free = Some(send::free);
    module.btl_prepare_src = Some(send::prepare_src);
    module.btl_send = Some(send::send);
    module.btl_sendi = Some(send::sendi);
    module.btl_dump = Some(dump);
    describe_limits(&mut module, settings, plan);
    if has_cache {
        describe_one_sided(&mut module, settings, plan);
    }
    // SAFETY: Open MPI has no module of ours at this point, and nothing else touches it.
    unsafe { pointer().write(module) };
}

fn describe_limits(module: &mut Module, settings: &ModuleSettings, plan: &Plan) {
    module.btl_rdma_pipeline_send_length = settings.rdma_pipeline_send_length;
    module.btl_rdma_pipeline_frag_size = settings.rdma_pipeline_frag_size;
    // ob1's put pipeline waits for ever on a registration that fails, so it is used only where none
    // is kept and none should fail.
    let suits_pipeline = !cache::retains() && plan.config.memlock_bytes.is_none();
    let least = settings.eager_limit + settings.rdma_pipeline_send_length;
    module.btl_min_rdma_pipeline_size = (settings.min_rdma_pipeline_size)
        .unwrap_or(if suits_pipeline { least.max(PIPELINE_MARGIN_BYTES) } else { usize::MAX });
    // The transport splits transfers itself. But osc/rdma registers its local buffer a limit at a
    // time, and retries for ever, so each piece must fit in locked memory.
    let limit = plan.cache_limit_bytes.map_or(usize::MAX, |bytes| (bytes / 8).max(4096));
    (module.btl_put_limit, module.btl_get_limit) = (limit, limit);
}

fn describe_one_sided(module: &mut Module, settings: &ModuleSettings, plan: &Plan) {
    // Without get, ob1 commits a receiver to puts before it registers for them, and waits for ever
    // if that fails. So under a memlock limit it had better copy.
    if settings.put && (settings.get || plan.config.memlock_bytes.is_none()) {
        module.btl_flags |= sys::MCA_BTL_FLAGS_PUT | sys::GLUE_FLAG_REMOTE_COMPLETION;
        module.btl_put = Some(one_sided::put_or_get::<true>);
    }
    if settings.get {
        module.btl_flags |= sys::MCA_BTL_FLAGS_GET;
        module.btl_get = Some(one_sided::put_or_get::<false>);
    }
    // Atomics are never claimed to be coherent with the CPU's, so a window's owner uses ours too.
    if settings.atomics {
        module.btl_flags |= sys::MCA_BTL_FLAGS_ATOMIC_FOPS | sys::MCA_BTL_FLAGS_ATOMIC_OPS;
        module.btl_atomic_flags =
            sys::MCA_BTL_ATOMIC_SUPPORTS_ADD | sys::MCA_BTL_ATOMIC_SUPPORTS_CSWAP;
        module.btl_atomic_op = Some(one_sided::op_without_fetch);
        module.btl_atomic_fop = Some(one_sided::fetch_and_op);
        module.btl_atomic_cswap = Some(one_sided::compare_and_swap);
    }
    if settings.put || settings.get || settings.atomics {
        module.btl_registration_handle_size = cache::PUBLIC_BYTES;
        module.btl_register_mem = Some(cache::register_mem);
        module.btl_deregister_mem = Some(cache::deregister_mem);
    }
}

extern "C" fn register_error(
    _: *mut Module,
    callback: sys::mca_btl_base_module_error_cb_fn_t,
) -> c_int {
    guard(|| state::lock().on_error = callback);
    // A rank that only receives would otherwise be polled on every eighth call. ob1 comes here just
    // after its first add_procs, which would undo this.
    // SAFETY: the function is the component's own, which Open MPI unregisters.
    unsafe { sys::glue_poll_often(Some(progress::progress)) };
    sys::OPAL_SUCCESS
}

/// ob1 calls this, unchecked, when a debugger asks it for its state.
extern "C" fn dump(_: *mut Module, _: *mut sys::Endpoint, _: c_int) {
    guard(|| {
        let lines = state::lock().transport.describe();
        super::report::lines(&lines);
    });
}

extern "C" fn finalize(_: *mut Module) -> c_int {
    guard(stop::stop);
    sys::OPAL_SUCCESS
}
