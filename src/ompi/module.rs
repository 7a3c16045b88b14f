//! The one module: its limits, its flags and its table of entry points.

use std::ffi::c_int;

use super::stop;
use super::sys::{self, Module};
use super::{guard, handle, one_sided, procs, progress, register, report, send, state::State};
use crate::{protocol::plan::Plan, settings::ModuleSettings, verbs::Speed};

/// Fills the module in, before Open MPI is given it.
pub fn describe(component: *mut sys::mca_btl_base_component_t, state: &State, speed: Speed) {
    let (settings, plan) = (&state.settings.module, state.transport.plan());
    // SAFETY: a C structure of numbers, pointers and optional functions.
    let mut module: Module = unsafe { std::mem::zeroed() };
    module.btl_component = component;
    module.btl_eager_limit = settings.eager_limit_at(speed);
    module.btl_rndv_eager_limit = settings.rndv_eager_limit_at(speed);
    module.btl_max_send_size = settings.max_send_size;
    module.btl_exclusivity = settings.exclusivity;
    module.btl_latency = settings.latency;
    module.btl_bandwidth = settings.bandwidth.unwrap_or(speed.megabits).max(1);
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
    describe_limits(&mut module, state, speed);
    describe_one_sided(&mut module, settings, plan);
    // SAFETY: Open MPI has no module of ours at this point, and nothing else touches it.
    unsafe { sys::module().write(module) };
}

fn describe_limits(module: &mut Module, state: &State, speed: Speed) {
    let (settings, plan) = (&state.settings.module, state.transport.plan());
    module.btl_rdma_pipeline_send_length = settings.rdma_pipeline_send_length;
    // With puts alone, ob1 never finishes a truncated receive that takes several. 0 is no limit.
    module.btl_rdma_pipeline_frag_size =
        if settings.get { settings.rdma_pipeline_frag_size } else { 0 };
    // ob1's put pipeline cannot copy when a registration fails, so it is used only on request.
    let least_bytes = state.registrations.receives.and(settings.min_rdma_pipeline_size_at(speed));
    module.btl_min_rdma_pipeline_size = least_bytes.unwrap_or(usize::MAX);
    if least_bytes.is_some() {
        // For a truncated receive ob1 would send these bytes twice, and so finish the send too early.
        module.btl_rndv_eager_limit = 0;
    }
    // The transport splits transfers itself. But osc/rdma registers its local buffer a limit at a
    // time, and retries for ever, so each piece must fit in locked memory.
    let limit = plan.cache_limit_bytes.map_or(usize::MAX, |bytes| (bytes / 8).max(4096));
    (module.btl_put_limit, module.btl_get_limit) = (limit, limit);
    // An inline put needs no registration, which spares osc/rdma a copy.
    let inline_bytes = state.transport.rails().iter().map(|rail| rail.max_inline_bytes);
    module.btl_put_local_registration_threshold =
        inline_bytes.fold(plan.config.max_inline_bytes, usize::min);
}

fn describe_one_sided(module: &mut Module, settings: &ModuleSettings, plan: &Plan) {
    // Without get, ob1 commits a receiver to puts before it registers for them, and waits for ever
    // if that fails. So under a memlock limit it had better copy.
    if settings.put && (settings.get || plan.config.memlock_bytes.is_none()) {
        module.btl_flags |= sys::MCA_BTL_FLAGS_PUT | sys::GLUE_FLAG_REMOTE_COMPLETION;
        module.btl_put = Some(one_sided::put);
    }
    if settings.get {
        module.btl_flags |= sys::MCA_BTL_FLAGS_GET;
        module.btl_get = Some(one_sided::get);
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
        module.btl_registration_handle_size = size_of::<handle::Public>();
        module.btl_register_mem = Some(register::register_mem);
        module.btl_deregister_mem = Some(register::deregister_mem);
    }
}

unsafe extern "C" fn register_error(_: *mut Module, callback: sys::ErrorFn) -> c_int {
    // SAFETY: this is an entry point.
    let state = unsafe { State::get() };
    *state.on_error.lock() = callback;
    // A rank that only receives would otherwise be polled on every eighth call. ob1 comes here just
    // after its first add_procs, which would undo this.
    // SAFETY: the function is the component's own, which Open MPI unregisters.
    unsafe { sys::glue_poll_often(Some(progress::progress)) };
    state.registrations.threads.count_the_runtimes();
    // SAFETY: every framework is open by now, and the program has no window yet.
    unsafe { sys::glue_wrap_windows(state.is_fault_tolerant) };
    sys::OPAL_SUCCESS
}

/// ob1 calls this, unchecked, when a debugger asks it for its state.
extern "C" fn dump(_: *mut Module, _: *mut sys::RawEndpoint, _: c_int) {
    guard(|| State::shared().inspect(|state| report::lines(&state.transport.describe())));
}

extern "C" fn finalize(_: *mut Module) -> c_int {
    guard(stop::stop);
    sys::OPAL_SUCCESS
}
