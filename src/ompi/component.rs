//! The one symbol that the plug-in exports, and the component's life: register, open, init, close.

use std::ffi::{c_char, c_int};
use std::ptr;

use super::sys::{self, Module};
use super::{fault_tolerance, guard, hooks, offered::GlueHooks, parameters, progress, report};
use super::{staging, start, stop};
use crate::lock::Lock;
use crate::settings::{self, Settings};

const BUILT_FOR: &str = env!("OPEN_MPI_VERSION");
/// `btl-verbs doctor` finds this in the installed file.
const MARKER: &str = concat!("btl-verbs built for Open MPI ", env!("OPEN_MPI_VERSION"), "\0");

const HOOKS: GlueHooks = GlueHooks {
    read_counter: parameters::read_counter,
    release_memory: hooks::release_memory,
    enter_window: fault_tolerance::enter_window,
    leave_window: fault_tolerance::leave_window,
    before_free: staging::before_free,
    after_free: staging::after_free,
};

const fn name<const N: usize>(text: &str) -> [c_char; N] {
    let (mut name, mut index) = ([0; N], 0);
    while index < text.len() {
        name[index] = text.as_bytes()[index] as c_char;
        index += 1;
    }
    name
}

#[unsafe(no_mangle)]
static mut mca_btl_verbs_component: sys::mca_btl_base_component_t = {
    // SAFETY: a C structure of numbers, text and optional functions.
    let mut component: sys::mca_btl_base_component_t = unsafe { std::mem::zeroed() };
    let base = &mut component.btl_version;
    base.mca_major_version = sys::GLUE_MCA_MAJOR as c_int;
    base.mca_minor_version = sys::GLUE_MCA_MINOR as c_int;
    base.mca_project_name = name("opal");
    base.mca_project_major_version = sys::GLUE_MAJOR as c_int;
    base.mca_project_minor_version = sys::GLUE_MINOR as c_int;
    base.mca_project_release_version = sys::GLUE_RELEASE as c_int;
    base.mca_type_name = name("btl");
    base.mca_type_major_version = sys::GLUE_BTL_MAJOR as c_int;
    base.mca_type_minor_version = sys::GLUE_BTL_MINOR as c_int;
    base.mca_component_name = name("verbs");
    // These name the modex key, so they are Open MPI's: builds of different wire versions must find
    // each other's entries to refuse them clearly.
    base.mca_component_major_version = sys::GLUE_MAJOR as c_int;
    base.mca_component_minor_version = sys::GLUE_MINOR as c_int;
    base.mca_component_release_version = sys::GLUE_RELEASE as c_int;
    base.mca_register_component_params = Some(register);
    base.mca_open_component = Some(open);
    base.mca_close_component = Some(close);
    component.btl_init = Some(init);
    component.btl_progress = Some(progress::progress);
    component
};

/// From open to init.
static SETTINGS: Lock<Option<Result<Settings, settings::Error>>> = Lock::new(None);

fn pointer() -> *mut sys::mca_btl_base_component_t {
    &raw mut mca_btl_verbs_component
}

/// Open MPI checks nothing that tells its series apart, and a wrong build would corrupt memory.
fn check_build(has_runtime: bool) -> Result<(), String> {
    // SAFETY: this works with any Open MPI, and the version is static text.
    let running = unsafe { sys::copy_text(sys::glue_attach(&HOOKS)) };
    let running = running.unwrap_or_else(|| "of an unknown version".into());
    let is_same_series = running.split('.').take(2).eq(BUILT_FOR.split('.').take(2));
    // SAFETY: sizes can be asked of any Open MPI, and a convertor is made only if they match.
    let layouts_match =
        || unsafe { sys::glue_sizes_match() && (!has_runtime || sys::glue_convertor_matches()) };
    let difference = match is_same_series {
        true if layouts_match() => return Ok(()),
        true => ", configured differently",
        false => "",
    };
    let this = std::hint::black_box(MARKER).trim_end_matches('\0');
    let remedy = "Rebuild it with `make install MPICC=` and that Open MPI's mpicc.";
    Err(format!("this is {this}, but the job runs Open MPI {running}{difference}. {remedy}"))
}

/// Says why not, and ends a job that requires RDMA.
fn is_right_build(has_runtime: bool, is_required: bool) -> bool {
    match check_build(has_runtime) {
        Ok(()) => return true,
        Err(refusal) if is_required => report::die(&refusal),
        Err(refusal) => report::error(&refusal),
    }
    false
}

/// `ompi_info` calls this too, with no runtime, so it touches no device.
extern "C" fn register() -> c_int {
    guard(|| {
        let has_counters = check_build(false).is_ok();
        parameters::register(pointer().cast());
        if has_counters {
            parameters::register_counters(pointer().cast());
        }
        sys::OPAL_SUCCESS
    })
}

extern "C" fn open() -> c_int {
    guard(|| {
        let settings = parameters::resolve();
        if !is_right_build(false, settings.as_ref().is_ok_and(|settings| settings.require)) {
            return sys::OPAL_ERR_NOT_AVAILABLE;
        }
        *SETTINGS.lock() = Some(settings);
        sys::OPAL_SUCCESS
    })
}

/// Returns null to step aside.
unsafe extern "C" fn init(count: *mut c_int, _: bool, _: bool) -> *mut *mut Module {
    guard(|| {
        report::identify();
        let settings = SETTINGS.lock().take().unwrap_or_else(parameters::resolve);
        // Open MPI would swallow an error and run the job on TCP.
        let settings = settings.unwrap_or_else(|error| report::die(&error.to_string()));
        let is_up = is_right_build(true, settings.require) && start::start(pointer(), settings);
        // SAFETY: `count` is the caller's variable, and Open MPI frees the array.
        unsafe {
            count.write(is_up.into());
            if !is_up {
                return ptr::null_mut();
            }
            let modules = libc::malloc(size_of::<*mut Module>()).cast::<*mut Module>();
            assert!(!modules.is_null(), "out of memory");
            modules.write(sys::module());
            modules
        }
    })
}

extern "C" fn close() -> c_int {
    guard(stop::stop);
    guard(parameters::withdraw_openib_names);
    report::forget_identity();
    sys::OPAL_SUCCESS
}
