//! The one symbol that the plug-in exports, and the component's life: register, open, init, close.

use std::ffi::{c_char, c_int};
use std::ptr;

use super::sys::{self, Module};
use super::{builds, guard, parameters, priority, progress, report, start, stop};

const fn name<const N: usize>(text: &str) -> [c_char; N] {
    let (mut name, mut index) = ([0; N], 0);
    while index < text.len() {
        name[index] = text.as_bytes()[index] as c_char;
        index += 1;
    }
    name
}

const fn number(digits: &str) -> c_int {
    let Ok(number) = c_int::from_str_radix(digits, 10) else { panic!("a version is numbers") };
    number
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
    base.mca_component_major_version = number(env!("CARGO_PKG_VERSION_MAJOR"));
    base.mca_component_minor_version = number(env!("CARGO_PKG_VERSION_MINOR"));
    base.mca_component_release_version = number(env!("CARGO_PKG_VERSION_PATCH"));
    base.mca_register_component_params = Some(register);
    base.mca_open_component = Some(open);
    base.mca_close_component = Some(close);
    component.btl_init = Some(init);
    component.btl_progress = Some(progress::progress);
    component
};

fn pointer() -> *mut sys::mca_btl_base_component_t {
    &raw mut mca_btl_verbs_component
}

/// Says why not, and ends a job that requires RDMA.
fn is_right_build(has_runtime: bool) -> bool {
    match builds::check(has_runtime) {
        Ok(()) => return true,
        Err(refusal) if parameters::resolve().is_ok_and(|it| it.require) => report::die(&refusal),
        Err(refusal) => report::error(&refusal),
    }
    false
}

/// `ompi_info` calls this too, with no runtime, so it touches no device.
extern "C" fn register() -> c_int {
    guard(|| {
        if builds::check(false).is_ok() {
            let file = builds::own_path().unwrap_or_default();
            parameters::register(pointer().cast(), [&file.to_string_lossy(), builds::BUILT_FOR]);
            priority::put_ob1_before_libfabric();
            return sys::OPAL_SUCCESS;
        }
        // SAFETY: Open MPI reads the component again only after this call.
        match unsafe { builds::hand_over(pointer()) } {
            // Only a job that has asked for the plug-in hears why not, from `open`.
            Some(has_found_one) if has_found_one || parameters::is_asked_for() => sys::OPAL_SUCCESS,
            _ => sys::OPAL_ERR_NOT_AVAILABLE,
        }
    })
}

extern "C" fn open() -> c_int {
    guard(|| {
        if !is_right_build(false) {
            return sys::OPAL_ERR_NOT_AVAILABLE;
        }
        priority::skip_rival_btls();
        sys::OPAL_SUCCESS
    })
}

/// Returns null to step aside.
unsafe extern "C" fn init(count: *mut c_int, _: bool, _: bool) -> *mut *mut Module {
    guard(|| {
        report::identify();
        // Open MPI would swallow an error and run the job on TCP.
        let settings =
            parameters::resolve().unwrap_or_else(|error| report::die(&error.to_string()));
        let is_up = is_right_build(true) && start::start(pointer(), settings);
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
    report::forget_identity();
    sys::OPAL_SUCCESS
}
