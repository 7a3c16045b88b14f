//! MCA parameters and MPI_T counters. Open MPI holds the text of each setting; `settings` reads it.

use std::ffi::{CString, c_char, c_int};
use std::{env, mem, path::Path, ptr, sync::atomic::AtomicPtr, sync::atomic::Ordering::Relaxed};

use super::{guard, state::State, sys};
use crate::settings::{self, Given, PARAMETERS, Settings};
use crate::{lock::Lock, protocol::COUNTERS};

/// The variables that list the files which Open MPI has read settings from.
const FILE_LISTS: [&str; 2] = ["mca_base_param_files", "mca_base_envar_file_prefix"];

fn c_text(text: &str) -> CString {
    CString::new(text).expect("our own names and help have no NUL")
}

/// Where Open MPI keeps each parameter's value.
static VALUES: [AtomicPtr<c_char>; PARAMETERS.len()] =
    [const { AtomicPtr::new(ptr::null_mut()) }; PARAMETERS.len()];

/// The openib variables that we have registered, each with the place of its value.
static BORROWED_NAMES: Lock<Vec<(c_int, Box<AtomicPtr<c_char>>)>> = Lock::new(Vec::new());

pub fn register(component: *const sys::mca_base_component_t) {
    for (parameter, value) in PARAMETERS.iter().zip(&VALUES) {
        let [name, help, default] = [parameter.name, parameter.help, parameter.default].map(c_text);
        value.store(default.as_ptr().cast_mut(), Relaxed);
        let (level, storage) = (parameter.level.into(), value.as_ptr());
        // SAFETY: Open MPI copies all three texts, and stores its copy of the value.
        unsafe {
            sys::glue_register_parameter(component, name.as_ptr(), help.as_ptr(), level, storage);
        }
    }
}

pub fn register_counters(component: *const sys::mca_base_component_t) {
    for (index, counter) in COUNTERS.iter().enumerate() {
        let [name, help] = [counter.name, counter.help].map(c_text);
        // A level says how things stand, rather than how often something has happened.
        let is_level = counter.name.starts_with("open_") || counter.name.ends_with("pinned_bytes");
        // SAFETY: Open MPI copies both texts.
        unsafe {
            sys::glue_register_counter(component, name.as_ptr(), help.as_ptr(), is_level, index)
        };
    }
}

/// Zero unless the module is in use.
pub extern "C" fn read_counter(index: usize) -> u64 {
    guard(|| State::shared().map_or(0, |state| (COUNTERS[index].read)(&state.counters())))
}

/// A variable's text, and its origin unless it is the default.
fn read(full_name: &str) -> Option<(String, Option<String>)> {
    let mut origin = ptr::null();
    // SAFETY: the value is ours to free, and the origin is Open MPI's.
    unsafe {
        let value = sys::glue_read_parameter(c_text(full_name).as_ptr(), &mut origin);
        Some((sys::take_text(value)?, sys::copy_text(origin)))
    }
}

/// What the user has set `mpi_leave_pinned` to, unless it is left to the network.
pub fn leave_pinned() -> Option<bool> {
    let (value, origin) = read("mpi_leave_pinned")?;
    origin.and(value.parse::<i32>().ok()).filter(|&value| value >= 0).map(|value| value > 0)
}

fn borrow_openib_name(name: &str) {
    let (name, value) = (c_text(name), Box::<AtomicPtr<c_char>>::default());
    // SAFETY: Open MPI copies the name, and the value's place is kept until the name is withdrawn.
    let index = unsafe { sys::glue_register_openib_parameter(name.as_ptr(), value.as_ptr()) };
    if index >= 0 {
        BORROWED_NAMES.lock().push((index, value));
    }
}

/// They are in another component's group, which Open MPI does not withdraw along with ours.
pub fn withdraw_openib_names() {
    for (index, _value) in mem::take(&mut *BORROWED_NAMES.lock()) {
        // SAFETY: the variable is ours, and one that is already withdrawn is left alone.
        unsafe { sys::glue_withdraw_parameter(index) };
    }
}

/// Reads every setting. An openib name is looked up rather than made a synonym, which would win
/// over the new name. This must come after all components have registered, so as to share openib's
/// own variables if it is loaded, and before any has given up and withdrawn them.
pub fn resolve() -> Result<Settings, settings::Error> {
    let mut settings = settings::resolve(|full_name| {
        if let Some(name) = full_name.strip_prefix(settings::OPENIB_PREFIX) {
            borrow_openib_name(name);
        }
        let (value, origin) = read(full_name)?;
        Some(Given { value, origin: origin? })
    })?;
    settings.warnings.extend(settings::misspellings(typed_names().into_iter()));
    Ok(settings)
}

/// Every parameter name that the user has typed, known or not.
pub fn typed_names() -> Vec<String> {
    let in_environment = env::vars_os().filter_map(|(name, _)| {
        Some(name.to_str()?.strip_prefix(settings::file::ENVIRONMENT_PREFIX)?.to_owned())
    });
    let lists: Vec<String> = FILE_LISTS.iter().filter_map(|name| Some(read(name)?.0)).collect();
    let files = lists.iter().flat_map(|list| list.split([',', ':']));
    in_environment.chain(files.flat_map(|file| settings::names_in_file(Path::new(file)))).collect()
}
