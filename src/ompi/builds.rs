//! Which build serves the running Open MPI. It checks nothing that tells its series apart, and a wrong
//! build would corrupt memory.
//!
//! Builds for several Open MPIs can lie in one directory, as `openmpi-VERSION-….so`. The file that
//! Open MPI loads is a link to one of them, which hands over to another if it is not the right one.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, mem};

use super::{fault_tolerance, hooks, offered::GlueHooks, parameters, staging, sys};

type Component = sys::mca_btl_base_component_t;

pub const BUILT_FOR: &str = env!("OPEN_MPI_VERSION");
/// `btl-verbs doctor` finds this in the installed file.
const MARKER: &str = concat!("btl-verbs built for Open MPI ", env!("OPEN_MPI_VERSION"), "\0");
/// `make` finds this, and so tells two installations of one version apart.
const LIBDIRS: &str = concat!("built against ", env!("OPEN_MPI_LIBDIRS"), ".");

const HOOKS: GlueHooks = GlueHooks {
    read_counter: parameters::read_counter,
    release_memory: hooks::release_memory,
    enter_window: fault_tolerance::enter_window,
    leave_window: fault_tolerance::leave_window,
    before_free: staging::before_free,
    after_free: staging::after_free,
};

fn running_version() -> String {
    // SAFETY: this works with any Open MPI, and the version is static text.
    let running = unsafe { sys::copy_text(sys::glue_attach(&HOOKS)) };
    running.unwrap_or_else(|| "of an unknown version".into())
}

/// Fails with what to tell the user.
pub fn check(has_runtime: bool) -> Result<(), String> {
    std::hint::black_box(LIBDIRS);
    let running = running_version();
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
    let remedy = "Add a build with `make install MPICC=` and that Open MPI's mpicc.";
    Err(format!("this is {this}, but the job runs Open MPI {running}{difference}. {remedy}"))
}

/// The path by which this build was loaded.
pub fn own_path() -> Option<PathBuf> {
    // SAFETY: the structure holds only pointers, and success makes its name a C string.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        let is_found = libc::dladdr(own_path as *const _, &mut found) != 0;
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

/// Loads a build and has it register, which only the right one does.
fn try_build(file: &Path) -> Option<Component> {
    let file = CString::new(file.to_owned().into_os_string().into_vec()).ok()?;
    // SAFETY: the file was installed with this one. Every series lays a component out alike.
    unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_LAZY).as_mut()?;
        let symbol = libc::dlsym(library, c"mca_btl_verbs_component".as_ptr());
        let component = *symbol.cast::<Component>().as_ref()?;
        let register = component.btl_version.mca_register_component_params?;
        (register() == sys::OPAL_SUCCESS).then_some(component)
    }
}

/// Fills `component` from the right build, and says whether there was one. `None` if this build is
/// itself being tried by another.
///
/// # Safety
///
/// Nothing else is using `component`.
pub unsafe fn hand_over(component: *mut Component) -> Option<bool> {
    let own = own_path().filter(|path| path.ends_with("mca_btl_verbs.so"))?.canonicalize().ok()?;
    let is_for = |file: &PathBuf, version: &str| {
        file.file_name().is_some_and(|name| {
            name.as_bytes().starts_with(format!("openmpi-{version}").as_bytes())
        })
    };
    let mut files: Vec<_> =
        fs::read_dir(own.parent()?).ok()?.flatten().map(|it| it.path()).collect();
    let running = running_version();
    let series = running.split_inclusive('.').take(2).collect::<String>();
    files.retain(|file| *file != own && is_for(file, &series));
    files.sort_by_key(|file| (!is_for(file, &format!("{running}-")), file.clone()));
    let found = files.iter().find_map(|file| try_build(file));
    // SAFETY: by the caller's promise.
    Some(found.map(|found| unsafe { component.write(found) }).is_some())
}
